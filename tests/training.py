"""Short training runs on tiny models, with ours or with stock TRL as the oracle."""

import copy
import tempfile

import pytest
import tiny
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer

from trl_c2dpo import C2DPOConfig, C2DPOTrainer

# SGD, because Adam turns rounding noise in a gradient near zero into a whole step.
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": 0.05,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}
PER_TOKEN = {"entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy"}
TIMES = ("runtime", "per_second", "preparation_time")


def build(kind, config, model, rows, output_dir, trainer, settings):
    rows = tiny.pairs(11) if rows is None else rows
    args = config(str(output_dir or tempfile.mkdtemp()), **{**SETTINGS, **settings})
    trainer = {"processing_class": tiny.tokenizer(), **(trainer or {})}
    return kind(model, args=args, train_dataset=Dataset.from_list(rows) if isinstance(rows, list) else rows, **trainer)


def ours(model=None, rows=None, output_dir=None, trainer=None, kind=C2DPOTrainer, **settings):
    model = tiny.model() if model is None else model
    return build(kind, C2DPOConfig, model, rows, output_dir, trainer, {"write_report": False, **settings})


def stock(model=None, rows=None, output_dir=None, trainer=None, kind=DPOTrainer, **settings):
    model, trainer = tiny.model() if model is None else model, dict(trainer or {})
    if not isinstance(model, str) and not hasattr(model, "peft_config") and "peft_config" not in trainer:
        trainer.setdefault("ref_model", copy.deepcopy(model).eval())
    return build(kind, DPOConfig, model, rows, output_dir, trainer, settings)


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def weights(trainer):
    return {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_same_run(mine, theirs, skip=PER_TOKEN):
    """Equal weights, and each of the oracle's metrics equal too. Per-token means differ once a step is regrouped."""
    torch.testing.assert_close(weights(mine), weights(theirs), atol=2e-6, rtol=1e-4)
    assert len(mine.state.log_history) == len(theirs.state.log_history)
    for got, expected in zip(mine.state.log_history, theirs.state.log_history, strict=True):
        # Before the first update, accuracy compares two numbers that are 0 but for rounding.
        noise = (
            {"rewards/accuracies", "displacement/chosen_fell"}
            if abs(expected.get("rewards/margins", 1)) < 1e-5
            else ()
        )
        keys = [key for key in expected if key not in skip and key not in noise and not key.endswith(TIMES)]
        assert {key: got[key] for key in keys} == pytest.approx(
            {key: expected[key] for key in keys}, rel=1e-3, abs=1e-4
        )


class Killed(BaseException):
    pass


class KillAt(TrainerCallback):
    """Ends the run before `step` is logged or saved."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise Killed


def killed(trainer, step, **options):
    trainer.add_callback(KillAt(step))
    with pytest.raises(Killed):
        trainer.train(**options)
    return trainer


def reply_log_prob(model, prompt_ids, reply_ids):
    """The oracle for a log-probability: one sequence through the model's own forward, summed in float64."""
    logits = model(input_ids=torch.tensor([prompt_ids + reply_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(reply_ids)), reply_ids].sum()
