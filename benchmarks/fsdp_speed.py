"""Training under FSDP2 beside stock TRL, and a filter pass from a gathered policy beside one from the shards.

    PYTHONPATH=tests torchrun --standalone --nproc-per-node 2 benchmarks/fsdp_speed.py tldr.json ultrafeedback.jsonl

The model, the tokens and the contenders are those of `training_speed.py`'s Llama.
Each repeat takes other pairs.
"""

import argparse
import os
import statistics
import tempfile

import launch
from shapes import SHAPES
from training_speed import BY_LENGTH, GPU, build_model, build_trainer, measure, now, tokenized
from transformers import AutoTokenizer

from trl_c2dpo import FilteredDPOCallback, data
from trl_c2dpo.filtering.decide import Filter
from trl_c2dpo.system import ranks

TUNED = {"activation_checkpointing": False, **BY_LENGTH}
CONTENDERS = {
    "stock": [{}],
    "tuned": [{"per_device_train_batch_size": size, **TUNED} for size in (1, 2)],
}


def fsdp():
    return {"fsdp": True, "fsdp_config": {"version": 2}, "ddp_backend": None if GPU else "gloo"}


def filter_seconds(rows, tokenizer, gather):
    model = build_model({**SHAPES["llama"], "vocab_size": len(tokenizer)})
    callback = FilteredDPOCallback(
        lambda completions: [0] * len(completions), generation_kwargs={"max_new_tokens": 64}
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = {**fsdp(), "bf16": GPU, "ds3_gather_for_generation": gather}
        trainer = build_trainer(model, rows, tokenizer, True, False, folder, settings)
        trainer.inspect_models()
        passing, start = Filter(callback, rows, tokenizer, trainer.shared_policy, 0, None), now()
        passing.decide(list(range(len(rows))), 0)
        return now() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--tokenizer", default="EleutherAI/pythia-70m")
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(micro_batch=8, step=8, steps=2, warmup=0, max_length=1024, bf16=False)  # on each rank
    options = parser.parse_args()
    if not GPU:
        launch.allow_fsdp_on_cpu()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    count = options.step * options.steps * int(os.environ["WORLD_SIZE"])
    for file in options.files:
        pairs, gains = tokenized(data.load(file), tokenizer, options.max_length).shuffle(seed=0), {}
        for repeat in range(options.repeats):
            rows = pairs.select(range(repeat * count, (repeat + 1) * count))

            def speed(ours, settings, rows=rows):
                return measure("llama", False, rows, tokenizer, ours, {**fsdp(), **settings}, options)["speed"]

            ours = speed(True, {})
            for name, tries in CONTENDERS.items():
                gains.setdefault(name, []).append(ours / max(speed(False, settings) for settings in tries))
        gathered, sharded = (filter_seconds(rows, tokenizer, gather) for gather in (True, False))
        if ranks.rank() == 0:
            for name, found in gains.items():
                print(f"{file}: {statistics.median(found):.1f}x {name} ({min(found):.1f}-{max(found):.1f})")
            print(f"{file}: a filter pass takes {gathered:.1f} s gathered, and {sharded:.1f} s from the shards")


if __name__ == "__main__":
    main()
