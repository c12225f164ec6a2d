"""The two tasks, with the models and data that they need."""

import json
import re
from statistics import fmean

from trl_c2dpo import cli, data
from trl_c2dpo.cli import recipes
from trl_c2dpo.generation import sample
from trl_c2dpo.rewards import Reward, contains_answer
from trl_c2dpo.system import files, loading

from . import reviews
from .runs import COMMON, Task


def capitals(root):
    def rows(split):
        return data.load(str(recipes.FOLDER / f"capitals/{split}.jsonl"))

    prompts = {"validation": [*rows("validation")] * 2, "test": [*rows("test")] * 3}
    model, sampling = "HuggingFaceTB/SmolLM2-135M-Instruct", {"max_new_tokens": 20}
    return Task(model, rows("train"), contains_answer, prompts, sampling, {"bf16": False}, checkpoints=(18,))


def open_ended(root):
    return Task(
        str(root / "sft"),
        data.load(str(root / "train_pairs.jsonl")),
        reviews.gold,
        {split: reviews.prompts(split) for split in ("validation", "test")},
        reviews.SAMPLING,
        {"bf16": True, "lr_scheduler_type": "constant"},
        checkpoints=(24, 40, 64, 96, 128),
        filter={"fdpo_reward_model": str(root / "proxy"), "fdpo_generation_kwargs": reviews.SAMPLING},
    )


TASKS = {"capitals": capitals, "reviews": open_ended}


def prepare_reviews(root):
    """Make the starting model, the pairs and the filter's proxy. Returns facts about them."""
    training = {name: COMMON[name] for name in ("use_cpu", "activation_checkpointing", "save_strategy")}
    training |= {"bf16": True, "per_device_train_batch_size": 16, "num_train_epochs": 2}
    if not (root / "sft/train_results.json").exists():
        source = write_rows(root / "demonstrations.jsonl", demonstrations())
        options = {"learning_rate": 5e-5, "pad_to_multiple_of": 1, "output_dir": root / "sft", **training}
        command("sft", model_name_or_path=reviews.POLICY, dataset_name=source, **options)
    for part in ("train", "proxy_test"):
        if not (output := root / f"{part}_pairs.jsonl").exists():
            source = write_rows(root / f"{part}.jsonl", reviews.prompts(part))
            options = {"reward_model": "study.reviews:gold", "quality": "mix", "output": output, **reviews.SAMPLING}
            command("pairs", model_name_or_path=root / "sft", dataset_name=source, **options)
    if not (root / "proxy/train_results.json").exists():
        options = {"learning_rate": 1e-4, "output_dir": root / "proxy", **training}
        command("reward", model_name_or_path=reviews.PROXY, dataset_name=root / "train_pairs.jsonl", **options)

    pairs, held_out = (data.load(str(root / f"{part}_pairs.jsonl")) for part in ("train", "proxy_test"))
    proxy = Reward(root / "proxy")
    chosen, rejected = (proxy.score(held_out["prompt"], held_out[side]) for side in ("chosen", "rejected"))
    facts = {"proxy_accuracy": fmean(a > b for a, b in zip(chosen, rejected, strict=True))}
    for quality in ("low", "high"):
        scores = [pair["score_chosen"] for pair in pairs if pair["quality"] == quality]
        facts |= {f"{quality}_pairs": len(scores), f"{quality}_chosen_score": fmean(scores)}
    return facts | {"proxy_test_pairs": len(held_out)}


def demonstrations():
    """Those of the pretrained model's own samples that finish a sentence, which teach it to stop there."""
    model, tokenizer = loading.load_policy(reviews.POLICY)
    texts = [row["prompt"] for row in reviews.prompts("demonstrations")]
    settings = {"max_new_tokens": 12, "top_k": 50}
    samples = sample(model, tokenizer, data.encode_prompts(tokenizer, texts), range(len(texts)), settings)
    ends = [re.match(reviews.SENTENCE + r"(?=\s|$)", one.text) for one in samples]
    whole = [(text, end[0]) for text, end in zip(texts, ends, strict=True) if end]
    return [{"prompt": text, "completion": end} for text, end in whole if len(end.split()) >= 4]


def command(name, **options):
    if cli.main([name, *(text for key, value in options.items() for text in (f"--{key}", str(value)))]):
        raise RuntimeError(f"`trl-c2dpo {name}` failed.")


def write_rows(path, rows):
    with files.replacing(path) as scratch:
        scratch.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
