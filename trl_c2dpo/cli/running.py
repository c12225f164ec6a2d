"""What every training command does round its trainer: lock the folder, resume, train, save, and mark the end."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from .. import checkpoints, ranks
from ..errors import InputError
from ..files import replacing
from ..internals.weights import ignore_boolean_buffers, keep_4bit_trainable
from .settings import Job

logger = logging.getLogger(__name__)

CONFIG_FILE = "resolved_config.yaml"
FINISHED_FILE = "train_results.json"  # written last


def run(job: Job, build_trainer: Callable[[], Any]) -> None:
    if ranks.rank():
        logging.getLogger("trl_c2dpo").setLevel(logging.ERROR)
    output_dir = Path(job.args.output_dir)
    ranks.on_main(lambda: require_unfinished(output_dir))
    with checkpoints.sole_run(output_dir):
        checkpoint = ranks.on_main(lambda: starting_checkpoint(job, output_dir))
        trainer = build_trainer()
        keep_4bit_trainable(trainer.model)
        if job.script.ignore_bias_buffers:
            ignore_boolean_buffers(trainer.model)
        if not (checkpoint and checkpoint.parent == output_dir):
            ranks.on_main(lambda: write_config(job, output_dir))
        result = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        ranks.on_main(lambda: write_config(job, output_dir))
        name = job.script.dataset_name
        trainer.create_model_card(output_dir.name, dataset_name=None if not name or Path(name).exists() else name)
        trainer.save_state()
        trainer.save_model()
        trainer.save_metrics("train", result.metrics, combined=False)
    logger.info("The model is in %s.", output_dir)
    trainer.end()


def require_unfinished(output_dir: Path) -> None:
    if (output_dir / FINISHED_FILE).exists():
        raise InputError(f"{output_dir} holds a finished run. Choose another `--output_dir`, or delete that one.")
    models = ("config.json", "adapter_config.json")
    if not (output_dir / CONFIG_FILE).exists() and any((output_dir / name).exists() for name in models):
        raise InputError(f"{output_dir} already holds a model. Choose another `--output_dir`, or delete that one.")


def starting_checkpoint(job: Job, output_dir: Path) -> Path | None:
    require_unfinished(output_dir)
    request = job.args.resume_from_checkpoint
    request = {"true": True, "false": None, "no": None}.get(str(request).lower(), request)
    checkpoint = checkpoints.to_resume(request, output_dir) if request else checkpoints.last_complete(output_dir)
    if checkpoint is None:
        if any((folder / "trainer_state.json").exists() for folder in checkpoints.find_all(output_dir)[1:]) or (
            job.args.save_only_model and checkpoints.find_all(output_dir)
        ):
            raise InputError(f"{output_dir} holds checkpoints, but none that can be resumed. Choose another folder.")
        return None
    if not request and (output_dir / CONFIG_FILE).exists():
        before = yaml.safe_load((output_dir / CONFIG_FILE).read_bytes())
        fixed = {*checkpoints.FIXED_SETTINGS, *(own.name for own in dataclasses.fields(job.model))}
        fixed |= {"dataset_name", "dataset_config", "dataset_data_dir", "dataset_train_split", "datasets"}
        checkpoints.require_same(checkpoint, {key: before[key] for key in before if key in fixed}, stored(job.values))
    logger.info("Resuming from %s.", checkpoint)
    return checkpoint


def stored(value: Any) -> Any:
    """Settings as plain values, without credentials."""
    if isinstance(value, dict):
        return {key: stored(item) for key, item in value.items() if key != "token"}
    return [stored(item) for item in value] if isinstance(value, list) else getattr(value, "value", value)


def write_config(job: Job, output_dir: Path) -> None:
    with replacing(output_dir / CONFIG_FILE) as scratch:
        scratch.write_text(yaml.safe_dump(stored(job.values), allow_unicode=True), encoding="utf-8")
