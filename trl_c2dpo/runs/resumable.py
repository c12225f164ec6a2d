"""What `train`, `sft` and `reward` share: a folder that belongs to one run, whole checkpoints and exact resumes."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, cast

import torch
from datasets import Dataset, IterableDataset
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.fsdp import StateDictType
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import TrainOutput

from ..errors import InputError
from ..internals import fsdp, overridden
from ..internals.hub import without_peft_card
from ..system import ranks
from ..system.adapter_base import save_base
from ..system.loading import TrlConfig
from ..system.models import Model, ProcessingClass
from . import checkpoints, identity, model_card
from .disk import require_room
from .folder import RunFolder, sole_run
from .resolved_config import CONFIG_FILE, write_config
from .secrets import UnsavedToken, without_secrets
from .sigterm import StopOnSigterm
from .weights import (
    adapter_state,
    load_added_adapter,
    load_renamed_weights,
    require_finite_weights,
    require_trainable,
    save_trained_base_weights,
)

logger = logging.getLogger(__name__)


class DataSummary(Protocol):
    """What became of the rows. Its files wait to be written until the folder is known to be this run's."""

    def write(self) -> None: ...

    def changes(self) -> list[str]: ...


class ResumableTrainer(Trainer):
    """Goes before a TRL trainer among a class's bases. A subclass with more state extends the hooks."""

    # The Trainer's own annotations are wider than what TRL's trainers allow.
    args: TrlConfig
    model: Model
    processing_class: ProcessingClass
    train_dataset: Dataset | IterableDataset  # type: ignore[assignment]

    data_columns: tuple[str, ...] = ()  # those of the prepared data that are trained on
    skip_lists: DataSummary | None = None
    command_settings: Mapping[str, object] | None = None  # for `resolved_config.yaml`, if a command began the run

    def __init__(self, **arguments: object) -> None:
        with overridden(arguments["args"], enable_jit_checkpoint=False):
            super().__init__(**arguments)  # type: ignore[arg-type]
        self.sigterm = StopOnSigterm()
        self.add_callback(self.sigterm)
        self.run_folder: RunFolder | None = None
        self.saved_step = -1
        self.is_later_state = False  # whether the model was handed over already trained by the run that it resumes

    @property
    def run_dir(self) -> Path:
        return Path(str(self.args.output_dir))

    # The hooks.

    def reference_fingerprint(self) -> str | None:
        """That of a separate reference model, if there is one."""
        return None

    def identify_run(self) -> identity.Identity:
        dataset, columns, reference = self.train_dataset, self.data_columns, self.reference_fingerprint()
        run = identity.settings_identity(self.args) | identity.model_identity(self.model, reference)
        if isinstance(dataset, IterableDataset) and self.command_settings:  # a script may shuffle it with no seed
            run |= identity.stream_identity(dataset, columns)
        return run | identity.data_identity(dataset, columns)

    def saves_reference(self) -> bool:
        """Whether checkpoints hold a second model, which counts towards the disk that the run needs."""
        return False

    def start_run(self, checkpoint: Path | None) -> None:
        """Take up what `save_run` stored, or begin anew. The folder is this run's by now."""

    def save_run(self, checkpoint: Path) -> dict[str, object]:
        """Add files to a checkpoint, and return entries for its record."""
        return {}

    def hold_out(self, rows: Dataset) -> None:
        """Take raw rows as the eval set, after the trainer is built."""

    def write_training_report(self) -> None:
        """Show what training did, if this kind of run has a report."""

    # The life of a run.

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> TrainOutput:
        require_trainable(self.model)
        self.shard_policy()
        listening = self.sigterm.listening() if self.args.enable_jit_checkpoint else contextlib.nullcontext()
        with sole_run(self.run_dir), self.secrets_hidden():
            checkpoint = self.take_folder(resume_from_checkpoint)
            self.complete_loading(checkpoint)
            with listening:
                result = super().train(checkpoint and str(checkpoint), *args, **kwargs)  # type: ignore[arg-type]
        require_finite_weights(self.model, self.state.global_step)
        return result

    def shard_policy(self) -> None:
        """FSDP2 would do so after the run is identified. Until then, only rank 0 may hold the weights."""
        if self.accelerator.is_fsdp2:
            fsdp.shard(self.model, self.accelerator, self.optimizer)
            if fsdp.has_unreduced_head(self.model):
                raise InputError(
                    "FSDP2 has wrapped the output layer by itself, and TRL's loss would then not average its gradient "
                    "over the ranks. Wrap the transformer's layers only, as the default `auto_wrap_policy` does."
                )

    def take_folder(self, resume: str | bool | None) -> Path | None:
        output_dir, settings = self.run_dir, self.command_settings
        checkpoint = ranks.on_each(lambda: checkpoints.to_resume(resume, output_dir))[0]
        run = self.identify_run()
        if checkpoint:
            identity.require_same_tokens(checkpoint, run, self.skip_lists.changes() if self.skip_lists else [])
        self.is_later_state = checkpoint is not None and identity.comes_from(self.model, checkpoint)
        run = identity.continued(run, self.model, checkpoint)
        folder = self.run_folder = RunFolder(output_dir, run, self.args.should_save)
        sources = [Path(name)] if (name := self.model.config.name_or_path) else []
        sources += [output_dir] if identity.is_loaded_from(self.model, output_dir) else []
        folder.claim(checkpoint, sources, keeps_config=settings is not None)
        rows = getattr(self.train_dataset, "num_rows", None)
        folder.on_writers(lambda: require_room(self.args, self.model, rows, self.saves_reference()))
        self.start_run(checkpoint)
        if checkpoint and self.is_world_process_zero():
            logger.info("Resuming from %s.", checkpoint)
        self.saved_step = checkpoints.step_of(checkpoint) if checkpoint and folder.holds(checkpoint) else -1
        if self.skip_lists:
            folder.on_writers(self.skip_lists.write)
        if settings and not (folder.holds(checkpoint) and ranks.on_main((output_dir / CONFIG_FILE).exists)):
            folder.on_writers(lambda: write_config(output_dir, settings))
        return checkpoint

    def complete_loading(self, checkpoint: str | Path | None) -> None:
        if checkpoint and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):  # they have their own files
            load_renamed_weights(self.model, Path(checkpoint))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not load_added_adapter(self.model, Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.accelerator.is_fsdp2 and self.optimizer:
            fsdp.complete_state(self.optimizer)
        super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with contextlib.ExitStack() as stack:
            if self.accelerator.is_fsdp2 and self.optimizer and self.lr_scheduler:
                stack.enter_context(fsdp.loading_optimizer(self.optimizer, self.lr_scheduler))
            super()._load_optimizer_and_scheduler(checkpoint)

    def _init_training_state(self, *args: object, **kwargs: object) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(*args, **kwargs)
        # Resumed at its last step, the Trainer would take one more.
        return (self.state.num_train_epochs, 0) if self.state.global_step >= self.state.max_steps else (epoch, batches)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        folder, step = self.run_folder, self.state.global_step
        if folder is None:  # called by hand, outside `train`
            return super()._save_checkpoint(model, trial)
        if step == self.saved_step:  # writing it again would put a good checkpoint at risk
            return None
        require_finite_weights(self.model, step)
        # Uploading and deleting wait until the checkpoint is whole.
        with folder.writing_checkpoint(step) as record:
            with overridden(self.args, save_total_limit=None, push_to_hub=False):
                super()._save_checkpoint(model, trial)
            if folder.writes:  # again, with the settings as the user gave them
                torch.save(self.args, folder.checkpoint(step) / TRAINING_ARGS_NAME)
            if not self.args.save_only_model:
                record.update(self.save_run(folder.checkpoint(step)))
        self.saved_step = step
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder.checkpoint(step)))
        return folder.rotate(self.args.save_total_limit, {step, self.state.best_global_step})

    def _finalize_training(self, trial: object, num_train_samples: float, start_time: float) -> TrainOutput:
        cut_short, limit = self.sigterm.cut_short, self.args.save_total_limit
        if self.state.global_step > self.state.max_steps:
            raise InputError(
                f"The checkpoint is at step {self.state.global_step}, but this run ends at step "
                f"{self.state.max_steps}. Make the run longer, or name an earlier checkpoint."
            )
        if cut_short:
            if self.args.save_only_model:  # a checkpoint of this step may exist, with no optimizer state
                self.saved_step = -1
            with overridden(self.args, save_only_model=False):
                self._save_checkpoint(self.model_wrapped, trial)
            logger.warning("SIGTERM cut the run short at step %d. It can be resumed from there.", self.saved_step)
        loads_best = self.args.load_best_model_at_end and not cut_short
        with overridden(self.args, save_total_limit=None, load_best_model_at_end=loads_best):
            result = super()._finalize_training(trial, num_train_samples, start_time)
        self.complete_loading(self.state.best_model_checkpoint if loads_best else None)
        if self.run_folder and self.state.best_model_checkpoint and not cut_short:
            self.run_folder.rotate(limit, {self.state.best_global_step})
        return result

    # Saving the model.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under FSDP the Trainer saves nothing with a sharded state dict, and gathers all of an adapter's base."""
        with contextlib.ExitStack() as stack:
            if self.is_fsdp_enabled and not _internal_call:
                plugin = self.accelerator.state.fsdp_plugin
                stack.enter_context(overridden(plugin, state_dict_type=StateDictType.FULL_STATE_DICT))
            if self.accelerator.is_fsdp2 and isinstance(self.model, PeftModel):
                stack.enter_context(overridden(self.accelerator, get_state_dict=adapter_state))
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        folder = Path(output_dir or self.run_dir)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.secrets_hidden())
            if isinstance(model, PeftModel) and self.args.should_save:  # PEFT writes to the README too
                if model_card.is_users(folder):
                    stack.enter_context(without_peft_card(model))
                else:
                    stack.enter_context(model_card.writing(folder))
            super()._save(output_dir, state_dict)
        if isinstance(model, PeftModel) and self.args.should_save:
            save_trained_base_weights(model, state_dict, folder)
            save_base(model, folder)

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        """Write `README.md` in `output_dir`, unless the one there was written or edited by the user."""
        folder = self.run_dir
        if self.is_world_process_zero() and not model_card.is_users(folder):
            with model_card.writing(folder):
                super().create_model_card(*args, **kwargs)  # type: ignore[arg-type]

    def secrets_hidden(self) -> contextlib.AbstractContextManager[None]:
        token, loading = self.args.hub_token, cast(dict[str, object] | None, self.args.model_init_kwargs)
        return overridden(
            self.args, hub_token=token and UnsavedToken(token), model_init_kwargs=loading and without_secrets(loading)
        )
