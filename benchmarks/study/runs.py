"""One training run of the study, scored on held-out prompts as it goes."""

import copy
import tempfile
from dataclasses import dataclass, field
from statistics import fmean

import torch
from transformers import PrinterCallback, TrainerCallback

from trl_c2dpo import C2DPOConfig, C2DPOTrainer, data
from trl_c2dpo.evaluation.completions import describe
from trl_c2dpo.generation import rollout
from trl_c2dpo.generation.sampling import log_probs, seed_for
from trl_c2dpo.rewards import Reward
from trl_c2dpo.system import loading, models

from .protocol import best_point

COMMON = {"use_cpu": True, "activation_checkpointing": False, "per_device_train_batch_size": 8}
COMMON |= {"save_strategy": "no", "write_report": False, "disable_tqdm": True, "logging_steps": 1}


@dataclass
class Task:
    model: str
    pairs: object
    reward: object
    prompts: dict  # the rows of each held-out split, once for each sample
    sampling: dict
    training: dict
    checkpoints: tuple  # the steps at which a run is scored; the last one ends it
    filter: dict = field(default_factory=dict)


def measure(task, model, tokenizer, split, seed):
    """The mean score of fresh samples. Every model gets the same seeds, and so the same luck."""
    rows = task.prompts[split]
    prompts = rollout.encode(tokenizer, rows, models.position_limit(model.config))
    with torch.autocast("cpu", torch.bfloat16, enabled=task.training["bf16"]):
        drawn = rollout.draw(model, tokenizer, prompts, [seed_for(seed, i) for i in range(len(rows))], task.sampling)
        scores = rollout.score(Reward(task.reward), rows, [[one.exchange] for one in drawn], tokenizer)
        score = fmean(one.value for (one,) in scores)
        if split == "validation":
            return score
        ids = [one.ids for one in prompts], [one.sample.ids for one in drawn]
        kl = fmean(log_probs(model, *ids)) - fmean(log_probs(loading.load_policy(task.model)[0], *ids))
    texts = [data.as_text(one.exchange.completion) for one in drawn]
    found = {"score": score, "kl": kl, "distinct": len(set(texts)) / len(texts), "samples": texts[:2]}
    return found | describe(drawn)


def starting_model(task, seed):
    model, tokenizer = loading.load_policy(task.model)
    point = {"step": 0, **{split: measure(task, model, tokenizer, split, seed) for split in task.prompts}}
    return [point]


class Checkpoints(TrainerCallback):
    """Scores the model on the validation split at each of the task's checkpoints, and keeps the best weights."""

    def __init__(self, task, seed, is_tuning):
        self.task, self.seed, self.is_tuning, self.points = task, seed, is_tuning, []

    def on_log(self, args, state, control, logs, model, processing_class, **_):
        is_due = state.global_step in self.task.checkpoints or "train_runtime" in logs  # the filter may end it early
        if not is_due or state.global_step in [point["step"] for point in self.points]:
            return
        recent = [entry for entry in state.log_history if "displacement/chosen" in entry][-6:]
        point = {"step": state.global_step}
        point |= {side: fmean(entry[f"displacement/{side}"] for entry in recent) for side in ("chosen", "rejected")}
        if kept := [entry["fdpo/kept"] for entry in state.log_history if "fdpo/kept" in entry]:
            point["kept"] = kept[-1]
        if self.is_tuning or len(self.task.checkpoints) > 1:
            point["validation"] = measure(self.task, model, processing_class, "validation", self.seed)
        self.points.append(point)
        if not self.is_tuning and best_point(self.points) is point:
            self.best_weights = copy.deepcopy(model.state_dict())


def train(task, settings, seed, is_tuning):
    """The run's checkpoints. The best and the last are scored on the test split, which a tuning run never sees."""
    options = {**COMMON, **task.training, **settings, "seed": seed, "max_steps": task.checkpoints[-1]}
    if options.pop("filter", False):
        options |= task.filter
    checkpoints = Checkpoints(task, seed, is_tuning)
    with tempfile.TemporaryDirectory() as folder:
        args = C2DPOConfig(folder, **options)
        trainer = C2DPOTrainer(task.model, args=args, train_dataset=task.pairs, callbacks=[checkpoints])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    points, model, tokenizer = checkpoints.points, trainer.model, trainer.processing_class
    if not is_tuning:
        points[-1]["test"] = measure(task, model, tokenizer, "test", seed)
        if "test" not in (best := best_point(points)):
            model.load_state_dict(checkpoints.best_weights)
            best["test"] = measure(task, model, tokenizer, "test", seed)
    return points
