"""Lists per second with the Plackett-Luce loss, beside training on every ordered pair of the same lists.

python benchmarks/listwise_speed.py tldr_scored.json
"""

import argparse
import itertools
import os
import tempfile
from statistics import fmean

import torch
from datasets import Dataset
from transformers import PrinterCallback

from trl_c2dpo import C2DPOConfig, C2DPOTrainer, data


def seconds(model: str, rows: Dataset, loss: str, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRL_C2DPO_CACHE"] = folder
        args = C2DPOConfig(
            folder,
            loss_type=loss,
            per_device_train_batch_size=-(-len(rows) // steps),
            num_train_epochs=1,
            save_strategy="no",
            write_report=False,
            disable_tqdm=True,
        )
        trainer = C2DPOTrainer(model, args=args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        return trainer.train().metrics["train_runtime"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="scored lists")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--lists", type=int, default=256 if torch.cuda.is_available() else 8)
    options = parser.parse_args()

    lists = data.standardize(data.load(options.file), "lists").shuffle(0).select(range(options.lists))
    pairs = [
        {"prompt": row["prompt"], "chosen": row["responses"][i], "rejected": row["responses"][j]}
        for row in lists
        for i, j in itertools.combinations(range(len(row["scores"])), 2)
        if row["scores"][i] > row["scores"][j]
    ]
    steps = max(options.lists // 4, 1)
    as_lists = seconds(options.model, lists, "plackett_luce", steps)
    as_pairs = seconds(options.model, Dataset.from_list(pairs), "sigmoid", steps)
    print(
        f"{len(lists)} lists of {fmean(map(len, lists['scores'])):.1f} replies, or {len(pairs)} pairs; {steps} steps"
    )
    print(f"as lists {as_lists:.1f} s, as pairs {as_pairs:.1f} s: {as_pairs / as_lists:.1f}x")


if __name__ == "__main__":
    main()
