"""`C2DPOTrainer`: TRL's `DPOTrainer`, wired to the penalty, the packed forward, the reference and the filter.

The methods stand in the order in which a run meets them.
"""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import cast

import torch
from datasets import Dataset
from huggingface_hub import CommitInfo
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import (
    BitsAndBytesConfig,
    EvalPrediction,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from trl import DPOConfig, DPOTrainer

from . import data
from .config import C2DPOConfig, adopt, read_sampling
from .data.columns import Row
from .data.conversion import MASKS, TOKEN_COLUMNS
from .data.preparation import for_model
from .data.skips import SkipLists
from .data.sources import Data
from .errors import InputError
from .evaluation.displacement import FirstEpoch, measure_displacement, unseen_rows, write_displacement
from .evaluation.tracking import Tracker
from .evaluation.trained_prompts import record_trained_prompts
from .filtering.callback import FilteredDPOCallback, find_filter
from .filtering.decide import Filter
from .filtering.epochs import FilteredEpochs, RunLength
from .filtering.schedule import follow_epochs
from .forward.activations import Extent
from .forward.batches import REFERENCE, SCORES, SLOTS, Batch, Group, completion_logps, groups_of, pairs_of, slots_of
from .forward.collators import Collator, ListCollator, MaskingCollator, collator_for
from .forward.dropout import configured_dropout_off, disable_dropout
from .forward.packing import PackedBatch, pack
from .forward.passes import ForwardPass, PackedModel
from .forward.recomputation import Recomputation
from .forward.rows import longest_row, measure_rows
from .forward.steps import (
    DEPEND_ON_MICRO_BATCH,
    MicroBatch,
    StepPlan,
    mean_metrics,
    most_tokens,
    plan_step,
    worst_extent,
)
from .forward.support import Obstacles, obstacles_in
from .generation import rollout
from .generation.shared_policy import SharedPolicy, shared_policy
from .internals import overridden
from .internals.hub import ignoring_on_upload
from .internals.quantization import keep_qlora_trainable
from .internals.shards import is_sharded
from .losses import NEED_SCORES, wpo_weights
from .objective import Objective
from .reference.copying import prepared_copy
from .reference.model import Reference, ReferenceOptions
from .reference.starting_models import starting_models
from .report import is_replaceable, verdict, write_report
from .report.runs import FirstSight
from .report.samples import write_tracked
from .runs import checkpoints, identity
from .runs.disk import optimizer_memory
from .runs.folder import is_in_use, sole_run
from .runs.resumable import ResumableTrainer
from .runs.weights import stop_unless
from .system import ranks
from .system.devices import require_c_compiler, require_usable_gpus
from .system.files import full_name
from .system.memory import free_memory, spare_memory
from .system.models import Model, ProcessingClass, inference, text_tokenizer, trained_base_weights, training_precision

logger = logging.getLogger(__name__)

TAG = "c2-dpo"  # on the Hub
# These files quote the data.
HUB_IGNORE_PATTERNS = (
    "report.html",
    "displacement.json",
    "skipped_*",
    "fdpo/*",
    "tracked_samples/*",
    "trained_prompts.json",
    "earlier-*",
)
SAMPLES_UNDER = "samples text, with one process, DDP, DeepSpeed or FSDP2"
# A subclass that overrides one of these may depend on what is in each micro-batch.
SEE_MICRO_BATCHES = ("compute_loss", "_compute_loss", "training_step", "_prepare_inputs", "get_batch_samples")


class C2DPOTrainer(ResumableTrainer, DPOTrainer):
    """[`~trl.DPOTrainer`] with the C2-DPO penalty and, given a [`FilteredDPOCallback`], filtered DPO.

    Building it loads the models, tokenizes the data, and lists unusable rows in `output_dir/skipped_*.jsonl`.

    Example:

    ```python
    trainer = C2DPOTrainer("Qwen/Qwen3-0.6B", args=C2DPOConfig("out", c2_lambda=2e-4), train_dataset=pairs)
    trainer.train()
    ```

    Args:
        model (`str` or [`~transformers.PreTrainedModel`] or [`~peft.PeftModel`]):
            The policy, or the Hub id or folder of a model or an adapter.
        ref_model ([`~transformers.PreTrainedModel`], *optional*):
            The reference. By default it is `model` as it is handed over.
        args ([`C2DPOConfig`] or [`~trl.DPOConfig`], *optional*):
            The settings. A `DPOConfig` is given our options, with their defaults, in place.
        data_collator (`Callable`, *optional*):
            Makes a batch of prepared rows. Only right-padded text is packed.
        train_dataset ([`~datasets.Dataset`] or [`~datasets.IterableDataset`]):
            Preferences, in any layout that [`trl_c2dpo.data.prepare`] reads.
        eval_dataset ([`~datasets.Dataset`] or [`~datasets.IterableDataset`] or `dict`, *optional*):
            Held-out preferences, or several named sets of them.
        processing_class ([`~transformers.PreTrainedTokenizerBase`] or [`~transformers.ProcessorMixin`], *optional*):
            By default the one saved with the model.
        compute_metrics (`Callable[[EvalPrediction], dict]`, *optional*):
            Computes further metrics at each evaluation.
        callbacks (`list[TrainerCallback]`, *optional*):
            A [`FilteredDPOCallback`] among them turns on the filter.
        optimizers (`tuple`, *optional*, defaults to `(None, None)`):
            An optimizer and a scheduler, in place of those that `args` describes.
        quantization_config ([`~transformers.BitsAndBytesConfig`], *optional*):
            How to quantize a `model` that is given by name.
        peft_config ([`~peft.PeftConfig`], *optional*):
            An adapter to add to the model and train.
    """

    args: C2DPOConfig
    data_collator: Collator
    skip_lists: SkipLists
    eval_dataset: Data | dict[str, Data] | None  # type: ignore[assignment]
    ref_model: nn.Module | None  # type: ignore[assignment]
    data_columns = (
        *TOKEN_COLUMNS["pairs"],
        "responses_ids",
        "score_chosen",
        "score_rejected",
        "scores",
        *MASKS.values(),
    )

    # 1. Setting up.

    def __init__(
        self,
        model: str | Model,
        ref_model: PreTrainedModel | None = None,
        args: DPOConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Data | None = None,
        eval_dataset: Data | dict[str, Data] | None = None,
        processing_class: ProcessingClass | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, LambdaLR | None] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        name = model if isinstance(model, str) else str(model.config.name_or_path)
        args = adopt(args or C2DPOConfig(f"{name.split('/')[-1]}-DPO"))
        if not args.use_cpu:
            require_usable_gpus()
            require_c_compiler()
        if args.fdpo_reward_model:
            settings = args.fdpo_margin, args.fdpo_start_epoch, read_sampling(args, "fdpo_generation_kwargs")
            callbacks = [
                *(callbacks or []),
                FilteredDPOCallback(args.fdpo_reward_model, *settings, args.fdpo_reward_label),
            ]
        gold, sampling = args.eval_gold_reward_model, read_sampling(args, "eval_generation_kwargs")
        self.gold_tracker = Tracker(gold, sampling, args.eval_gold_reward_label) if gold else None
        self.collator_class = collator_for(args.loss_type)
        self.skip_lists = SkipLists(args.output_dir, args.should_save, deferred=is_in_use(Path(str(args.output_dir))))
        self.filtered_epochs: FilteredEpochs | None = None
        self.recomputation: Recomputation | None = None
        self.unstretched_steps = 0  # the length of a schedule that does not follow the filter yet
        self.evaluated_rows: Data | None = None  # `evaluation_loop` is given only their loader
        self.step_plan: StepPlan | None = None
        self.step_losses: list[Tensor] = []
        self.last_reference: Reference | None = None
        self.trained_prompts: set[str] = set()  # on the ranks that write files
        self.starting_model = full_name(name)
        self.first_epoch, self.is_first_epoch = FirstEpoch(), False
        self.has_masks = False  # whether any prepared data has turns that are only context

        models = starting_models(
            model, ref_model, processing_class, peft_config, quantization_config, args, args.chat_template_path
        )
        self.has_images = False
        if isinstance(train_dataset, Data):
            train_dataset, self.has_images = for_model(train_dataset, models["processing_class"])
        # TRL's precomputation keeps no reference, and its check of f-divergences knows cDPO as `sigmoid`.
        losses = ["sigmoid" if name == "cdpo" else name for name in args.loss_type]
        with overridden(args, precompute_ref_log_probs=False, loss_type=losses, model_init_kwargs=None):
            super().__init__(
                **models,
                args=args,
                data_collator=data_collator,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                compute_metrics=compute_metrics,
                callbacks=callbacks,
                optimizers=optimizers,
            )
        self.loss_types, self.precompute_ref_logps = args.loss_type, args.precompute_ref_log_probs
        self.model.add_model_tags(TAG)
        if self.collator_class:
            if self.has_images:
                raise InputError(f"`loss_type={args.loss_type}` reads scores or lists, which images do not support.")
            self.data_collator = self.collator_class(self.data_collator)
        self.apply_masks()
        if args.disable_dropout:
            disable_dropout(self.model)
        keep_qlora_trainable(self.model, has_master_weights=self.has_engine)
        self.policy_pass = ForwardPass(
            self.model, args.pack_pairs, self.obstacles(), int(args.pad_to_multiple_of or 1)
        )
        self.policy_pass.announce(self.keeps_batches)
        if gold and not self.can_sample:
            raise InputError(f"`eval_gold_reward_model` {SAMPLES_UNDER}. Unset it.")
        if self.gold_tracker:
            for held_out in self.held_out_sets:
                rollout.require_columns(self.gold_tracker.reward, held_out.column_names)
        self.build_filtered_epochs()  # fails now if the filter cannot work
        if self.precompute_ref_logps:
            self.precompute_reference()

    def _prepare_dataset(
        self, dataset: Data, processing_class: ProcessingClass, args: DPOConfig, dataset_name: str
    ) -> Data:
        with args.main_process_first(local=False), args.main_process_first(local=True):
            prepared = data.prepare(
                dataset,
                processing_class,
                kind="lists" if self.collator_class is ListCollator else "pairs",
                max_length=args.max_length,
                truncation_mode=args.truncation_mode,
                columns=getattr(args, "dataset_columns", None),
                need_scores=bool(NEED_SCORES & set(args.loss_type)),
                num_proc=args.dataset_num_proc,
                name=dataset_name,
                seed=args.seed if args.data_seed is None else args.data_seed,
                output_dir=self.skip_lists,
            )
        # Only a stored data set knows whether it has any.
        self.has_masks |= not isinstance(prepared, Dataset) or not set(MASKS.values()).isdisjoint(prepared.features)
        return prepared

    def apply_masks(self) -> None:
        if self.has_masks and not isinstance(self.data_collator, MaskingCollator):
            self.data_collator = MaskingCollator(self.data_collator)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        by_length = self.args.train_sampling_strategy in ("group_by_length", "batch_rebalance")
        wanted = [*getattr(self.collator_class, "columns", ()), *([self.args.length_column_name] if by_length else ())]
        wanted += MASKS.values()
        columns = cast(list[str], self._signature_columns)
        columns += [name for name in wanted if name not in columns]

    def hold_out(self, rows: Dataset) -> None:
        if not self.has_images:
            rows, _ = for_model(rows, self.processing_class)
            rows = cast(Dataset, self._prepare_dataset(rows, self.processing_class, self.args, "eval"))
        self.eval_dataset = rows
        self.apply_masks()

    @property
    def held_out_sets(self) -> list[Dataset]:
        """The eval sets that are prepared and stored. `evaluate` takes others too."""
        given = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        columns = {"prompt"} if self.has_images else {"prompt_ids"}
        return [one for one in given if isinstance(one, Dataset) and columns <= set(one.column_names)]

    @property
    def splits_sequences(self) -> bool:
        return self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1

    @property
    def is_data_parallel(self) -> bool:
        """Whether this is one process, DDP, DeepSpeed or FSDP2. Under anything else, the model runs as in TRL."""
        return not self.splits_sequences and (self.accelerator.is_fsdp2 or not self.is_fsdp_enabled)

    @property
    def can_sample(self) -> bool:
        return self.is_data_parallel and not self.has_images

    @property
    def has_engine(self) -> bool:
        """DeepSpeed and FSDP keep master weights, and communicate for each micro-batch."""
        return self.is_deepspeed_enabled or self.is_fsdp_enabled

    @property
    def is_reentrant(self) -> bool:
        return bool(cast(dict[str, bool], self.args.activation_checkpointing_kwargs or {}).get("use_reentrant"))

    def obstacles(self) -> Obstacles:
        args, found = self.args, obstacles_in(self.model, training=True)
        if self.has_images:
            return Obstacles(regrouping="the data has images")
        if args.neftune_noise_alpha:
            return Obstacles(regrouping="NEFTune draws its noise for the batch")
        if not self.is_data_parallel:
            reason = "nothing else has been shown to be exact under FSDP1, or tensor, context or sequence parallelism"
            return Obstacles(regrouping=reason)
        if args.torch_compile or (self.is_reentrant and (args.world_size > 1 or self.is_deepspeed_enabled)):
            return found._replace(buckets="each weight must be used once in a pass")
        return found

    @property
    def frozen_reference(self) -> Reference:
        model = self.model if self.ref_model is None else self.ref_model
        # FSDP1 replaces the model when training starts.
        if self.last_reference is None or self.last_reference.wrapped is not model:
            options = ReferenceOptions(
                is_policy=self.ref_model is None,
                is_synced=self.args.sync_ref_model,
                may_pack=self.args.pack_pairs is not False,
                may_use_buckets=not self.args.torch_compile,
                ld_alpha=self.args.ld_alpha,
                pad_token_id=text_tokenizer(self.processing_class).pad_token_id,
                pad_to_multiple_of=self.policy_pass.multiple,
            )
            self.last_reference = Reference(model, self.accelerator, options)
        return self.last_reference

    def precompute_reference(self) -> None:
        per_device = self.args.per_device_train_batch_size
        size = self.args.precompute_ref_batch_size or per_device * (4 if self.policy_pass.packs else 1)
        self.train_dataset, held_out = self._precompute_ref_logps(self.train_dataset, "train", size), self.eval_dataset
        if isinstance(held_out, dict):
            self.eval_dataset = {name: self._precompute_ref_logps(rows, name, size) for name, rows in held_out.items()}
        elif held_out is not None:
            self.eval_dataset = self._precompute_ref_logps(held_out, "eval", size)

    def _precompute_ref_logps(self, dataset: Data, name: str, batch_size: int) -> Dataset:
        if self.has_images or not isinstance(dataset, Dataset):
            what = "vision datasets" if self.has_images else "an `IterableDataset`"
            raise InputError(f"`precompute_ref_log_probs=True` is not supported for {what}. Turn it off.")
        if self.ref_model is None and self.has_engine:
            return dataset  # an adapter's reference takes no memory, and cannot run until the policy is wrapped

        def measure(rows: list[Row]) -> Tensor:
            batch = self.collate(rows)
            return self.reference_logps(batch, self.text_groups(batch), packed=None)

        result: Dataset = dataset.remove_columns([column for column in REFERENCE if column in dataset.column_names])
        values = measure_rows(result, range(len(result)), batch_size, measure, f"Reference ({name})")
        self.frozen_reference.flush()
        self.frozen_reference.offload_to_cpu()
        for n, column in enumerate(REFERENCE):
            result = result.add_column(column, [row[n] for row in values])
        return result

    def collate(self, rows: list[Row]) -> Batch:
        """A batch on the device, as the data loader would make it."""
        return self._prepare_inputs(self._get_collator_with_removed_columns(self.data_collator)(rows))

    # 2. Starting a run. `ResumableTrainer.train` calls `identify_run`, then `start_run`.

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> TrainOutput:
        """Train as [`~transformers.Trainer.train`] does, then write `report.html` and print its verdict.

        Args:
            resume_from_checkpoint (`str` or `bool`, *optional*):
                A checkpoint of this run, or `True` for the last whole one in `output_dir`. Without it, the files of
                an earlier run in `output_dir` are moved to `earlier-1/`.
        """
        with sole_run(self.run_dir), ignoring_on_upload(self.args.output_dir, HUB_IGNORE_PATTERNS):
            self.inspect_models()
            self.filtered_epochs, self.step_plan, self.step_losses = self.build_filtered_epochs(), None, []
            try:
                result = super().train(resume_from_checkpoint, *args, **kwargs)
            finally:
                if self.last_reference:
                    self.last_reference.flush()
            if self.args.write_report:
                self.write_training_report()
        return result

    def inspect_models(self) -> None:
        """The user may have changed either model since the trainer was built."""
        shares_weights = self.ref_model is None and (self.accelerator.is_fsdp2 or not self.is_fsdp_enabled)
        if shares_weights and isinstance(self.model, PeftModel) and trained_base_weights(self.model):
            self.ref_model = prepared_copy(self.model, self.accelerator)
        self.shard_policy()
        self.policy_pass.inspect(self.model, self.obstacles())
        self.last_reference = None  # it is hashed anew when it is next used

    def build_filtered_epochs(self) -> FilteredEpochs | None:
        if not (callback := find_filter(self.callback_handler.callbacks)):
            return None
        if not isinstance(dataset := self.train_dataset, Dataset):
            raise InputError("Filtered DPO drops rows for good, which a streaming data set cannot. Load it whole.")
        if not self.can_sample:
            raise InputError(f"Filtered DPO {SAMPLES_UNDER}; not with images, FSDP1 or other parallelism.")
        args, policy = self.args, self.shared_policy
        return FilteredEpochs(
            Filter(callback, dataset, self.processing_class, policy, args.seed, args.max_length), args
        )

    def shared_policy(self) -> contextlib.AbstractContextManager[SharedPolicy]:
        """The policy, ready to sample from. Every rank must enter."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return shared_policy(self.model_wrapped, model, self.args.ds3_gather_for_generation)

    def reference_fingerprint(self) -> str | None:
        if self.ref_model is None:
            return None
        return self.frozen_reference.starting_fingerprint or str(self.frozen_reference.model.config.name_or_path)

    def identify_run(self) -> identity.Identity:
        settings = self.filtered_epochs and self.filtered_epochs.callback.settings
        return {**super().identify_run(), identity.FILTER: settings}

    def saves_reference(self) -> bool:
        return self.ref_model is not None and self.frozen_reference.has_plain_weights

    def start_run(self, checkpoint: Path | None) -> None:
        record = checkpoints.read_record(checkpoint) if checkpoint else None
        self.first_epoch = FirstEpoch(cast(list[FirstSight], record.get("first_epoch", [])) if record else ())
        was_replaced = checkpoint and self.frozen_reference.restore(checkpoint, record, self.is_later_state)
        if was_replaced and self.precompute_ref_logps:
            self.precompute_reference()
        if self.args.should_save:
            self.trained_prompts = record_trained_prompts(self.run_dir, self.train_dataset)
        self.require_memory_for_rewards(reserved=0)
        if self.filtered_epochs:
            self.filtered_epochs.start(checkpoint, None if checkpoint else self.unseen_pairs())
        if self.args.c2_lambda and self.is_world_process_zero():  # as a warning, which a script shows by default
            logger.warning(
                "The C2-DPO penalty is on: c2_lambda=%g, %s constraint, %s norm. `c2_lambda=0` is plain DPO.",
                *(self.args.c2_lambda, self.args.c2_constraint, self.args.c2_norm),
            )

    def require_memory_for_rewards(self, reserved: float) -> None:
        """`reserved` bytes of the free memory will be taken by the time that a reward model scores."""
        for user in (find_filter(self.callback_handler.callbacks), self.gold_tracker):
            if user:
                user.reward.require_memory(min(ranks.gather(free_memory(self.args.device))) - reserved)

    def _prepare_for_training(self, *arguments: object, **options: object) -> object:
        prepared = super()._prepare_for_training(*arguments, **options)
        is_allocated = bool(self.state.global_step)  # by loading the checkpoint
        self.require_memory_for_rewards(0 if is_allocated else optimizer_memory(self.model, self.args))
        return prepared

    def unseen_pairs(self) -> Dataset | None:
        """The first eval set that has pairs which the training set lacks, without the others."""
        found = (one.select(unseen_rows(one, self.train_dataset)) for one in self.held_out_sets)
        return next(filter(len, found), None)

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: DataLoader[Row]
    ) -> tuple[int, int, int, int, int, int | None, int]:
        values = super().set_initial_training_values(args, dataloader)
        # A filtered epoch may shrink to one step, so `max_steps` may take as many epochs.
        return (args.max_steps, *values[1:]) if self.filtered_epochs and args.max_steps > 0 else values

    def _init_training_state(self, *arguments: object, **options: object) -> tuple[int, int]:
        """Returns the epoch to start in, and the batches to skip."""
        start, self.recomputation = super()._init_training_state(*arguments, **options), None
        if epochs := self.filtered_epochs:
            unfiltered = RunLength(self.state.max_steps, self.state.num_train_epochs)
            epoch, skipped_batches, length = epochs.starting_point(self.state.global_step, unfiltered)
            self.update_max_steps(length)
            self.unstretched_steps = unfiltered.steps
            return epoch, skipped_batches
        return start

    # 3. Each epoch. With the filter, it has fewer pairs than the last.

    def _run_epoch(self, **arguments: object) -> None:  # type: ignore[override]
        self.is_first_epoch = arguments["epoch"] == 0
        if epochs := self.filtered_epochs:
            if self.unstretched_steps:  # the scheduler exists by the first epoch
                follow_epochs(self.lr_scheduler, self.args, epochs.epochs, self.unstretched_steps)
                self.unstretched_steps = 0
            plan = epochs.plan(number := cast(int, arguments["epoch"]))
            if plan.metrics:
                Trainer.log(self, plan.metrics)  # TRL's `log` would use up the training metrics gathered so far
            if plan.dataset is None:
                return self.stop_early()
            with overridden(self, train_dataset=plan.dataset):
                loader = self.callback_handler.train_dataloader = self.get_train_dataloader()
            steps = math.ceil(len(loader) / self.args.gradient_accumulation_steps)
            self.update_max_steps(epochs.begin(number, self.state.global_step, steps))
            self.state.compute_steps(self.args, self.state.max_steps)  # such as `save_steps`, if given as a share
            arguments.update(train_dataloader=loader, steps_in_epoch=len(loader), num_update_steps_per_epoch=steps)
        return super()._run_epoch(**arguments)

    def update_max_steps(self, length: RunLength) -> None:
        """Change when training stops, and tell the progress bar."""
        self.state.max_steps, self.state.num_train_epochs = length
        for callback in self.callback_handler.callbacks:
            for name in ("training_bar", "training_tracker"):  # in a terminal, and in a notebook
                if (bar := getattr(callback, name, None)) is not None:
                    bar.total = length.steps

    def stop_early(self) -> None:
        self.update_max_steps(RunLength(self.state.global_step, self.state.num_train_epochs))
        if self.args.save_strategy != "no" and self.state.global_step:
            self._save_checkpoint(self.model_wrapped, None)
        self.control.should_training_stop = True

    # 4. Each optimizer step. Its pairs are regrouped into micro-batches that waste less.

    @property
    def has_custom_reference(self) -> bool:
        return type(self).compute_ref_log_probs is not DPOTrainer.compute_ref_log_probs

    @property
    def keeps_batches(self) -> bool:
        """Whether the loss or a subclass depends on what is in each of TRL's micro-batches."""
        coupled = self.aux_loss_enabled or DEPEND_ON_MICRO_BATCH & set(self.loss_types)
        custom = self.has_custom_reference or any(
            getattr(type(self), name) is not getattr(C2DPOTrainer, name) or name in vars(self)
            for name in SEE_MICRO_BATCHES
        )
        return bool(coupled or custom)

    @property
    def regroups(self) -> bool:
        return (
            self.policy_pass.is_batch_invariant and self.frozen_reference.has_plain_weights and not self.keeps_batches
        )

    def get_train_dataloader(self) -> DataLoader[Row]:
        self.apply_masks()  # the user may have replaced the collator
        return super().get_train_dataloader()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | int | None]:
        self.frozen_reference.require_frozen_base()
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.policy_pass.announce(not self.regroups)
        plan = None
        if batches and self.regroups:
            reference, limit = self.frozen_reference, most_tokens(device, self.has_engine)
            plan = plan_step(
                batches, self.policy_pass, limit, reference.of_groups, device, reference.options.pad_token_id
            )
        if batches and self.spares_layers:
            micro_batches = (
                plan.micro_batches if plan else [MicroBatch(batch, None, torch.empty(0)) for batch in batches]
            )
            extents = [x for found in ranks.gather([one.extent for one in micro_batches]) for x in found]
            self.recomputation = self.recomputation or self.plan_recomputation(is_regrouped=plan is not None)
            self.recomputation.allow_for(Extent(*map(max, zip(*extents, strict=True))))
        if self.filtered_epochs:
            self.filtered_epochs.pairs_trained += sum(ranks.gather(sum(len(slots_of(batch)) for batch in batches)))
        self.step_plan = plan
        return batches, items

    @property
    def spares_layers(self) -> bool:
        args = self.args
        by_default = not (args.checkpointing_chosen or args.activation_offloading)
        is_wanted = args.activation_checkpointing and (by_default or args.activation_memory_gb is not None)
        # Reentrant checkpoints cannot take keys and values that a layer without one shares with them.
        return bool(is_wanted) and self.can_sample and args.pack_pairs is not False and not self.is_reentrant

    def plan_recomputation(self, is_regrouped: bool) -> Recomputation:
        args, dataset, multiple = self.args, self.train_dataset, self.policy_pass.multiple
        longest, completions = longest_row(dataset) if isinstance(dataset, Dataset) else (args.max_length or 0, 2)
        longest = math.ceil(min(longest, args.max_length or longest) / multiple) * multiple
        limit = most_tokens(args.device, self.has_engine) if is_regrouped else None
        worst, given = worst_extent(longest, completions, self._train_batch_size, limit), args.activation_memory_gb
        shards = args.world_size if is_sharded(self.model) else 1
        memory = spare_memory(self.model, shards) if given is None else given * 1e9
        return Recomputation(self.policy_pass.layers, worst, memory, is_all_spare=given is None)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        ends_step = self.accelerator.sync_gradients
        if self.step_plan and not ends_step:  # the Trainer counts its own micro-batches; ours all run on its last
            return torch.zeros((), device=self.args.device)
        plan, self.step_plan = self.step_plan, None
        with configured_dropout_off(self.model) if self.args.disable_dropout else contextlib.nullcontext():
            if plan:
                loss = self.run_plan(model, plan, num_items_in_batch)
            else:
                loss = super().training_step(model, inputs, num_items_in_batch)
        self.step_losses.append(loss)
        if ends_step:  # checked once a step, so that no micro-batch waits for the device
            total, self.step_losses = torch.stack(self.step_losses).sum(), []
            stop_unless(bool(total.isfinite()), f"The loss of step {self.state.global_step + 1} is not finite")
        return loss

    def run_plan(self, model: nn.Module, plan: StepPlan, num_items_in_batch: Tensor | int | None) -> Tensor:
        """Run each micro-batch. DDP synchronizes the gradients, and DeepSpeed steps, on the last alone."""
        losses, metrics = [], []
        for micro_batch in plan.micro_batches:
            is_last = self.accelerator.sync_gradients = micro_batch is plan.micro_batches[-1]
            syncs = is_last or self.has_engine  # else FSDP would keep whole gradients
            found: dict[str, list[float | Tensor]] = defaultdict(list)
            with (
                contextlib.nullcontext() if syncs else self.accelerator.no_sync(model),
                overridden(self, _metrics={"train": found}, _total_train_tokens=0),
            ):
                losses.append(super().training_step(model, micro_batch, num_items_in_batch))
            metrics.append({name: values[0] for name, values in found.items() if name != "num_tokens"})
        for name, mean in mean_metrics(plan, metrics).items():
            self._metrics["train"][name] += [mean] * plan.replaces  # TRL's log averages over its own micro-batches
        self.count_tokens(plan.tokens)
        return torch.stack(losses).sum()

    def count_tokens(self, count: int) -> None:
        self._total_train_tokens += count
        self._metrics["train"]["num_tokens"] = [self._total_train_tokens]

    # 5. Each micro-batch: pack it, get the reference's log-probs, run TRL's loss, and add ours.

    def _prepare_inputs(self, inputs: Batch | MicroBatch) -> Batch:
        if isinstance(inputs, MicroBatch):
            return cast(Batch, inputs)
        # Under DeepSpeed the Trainer rounds every float to the model's precision; in bf16, -300.9 becomes -300.
        exact = {key: inputs[key].to(self.args.device) for key in (SCORES, *REFERENCE) if key in inputs}
        prepared = super()._prepare_inputs(inputs)
        prepared.update(exact)
        return prepared

    def _compute_loss(
        self, model: nn.Module, inputs: Batch | MicroBatch, return_outputs: bool
    ) -> Tensor | tuple[Tensor, object]:
        """Run TRL's loss on a stand-in for the model that keeps the per-token outputs, then add ours from those."""
        micro_batch = inputs if isinstance(inputs, MicroBatch) else self.pack_batch(inputs)
        batch, reference, objective = micro_batch.batch, micro_batch.reference, self.current_objective()
        # Regrouped micro-batches differ in size between ranks, so their metrics are gathered once a step instead.
        accelerator = ranks.Alone(self.accelerator.device) if micro_batch.is_regrouped else self.accelerator
        packed_model = PackedModel(model, self.policy_pass, batch, micro_batch.packed)
        terms = {
            "loss_types": [x for x, _ in objective.trl_terms],
            "loss_weights": [x for _, x in objective.trl_terms],
        }
        recomputation = self.recomputation if self.model.training else None
        # `precompute_ref_logps` makes TRL read the reference's log-probs from the batch.
        with (
            overridden(self, precompute_ref_logps=True, accelerator=accelerator, **terms),
            recomputation.measuring(micro_batch.packed) if recomputation else contextlib.nullcontext(),
        ):
            result = super()._compute_loss(packed_model, pairs_of(batch, reference), return_outputs)

        outputs, slots = packed_model.outputs, slots_of(batch)
        weights = None
        if self.use_weighting and objective.extra_terms:
            weights = wpo_weights(outputs["log_probs"], outputs["log_sum_sq_probs"], batch["completion_mask"][:, 1:])
        policy = completion_logps(outputs["log_probs"], batch, self.ld_alpha)
        if self.is_first_epoch and self.model.training:
            self.first_epoch.add(self.state.global_step + 1, policy - reference)
        loss, metrics = objective(
            trl_loss=result[0] if return_outputs else result,
            policy=policy,
            reference=reference,
            present=slots >= 0,
            scores=batch[SCORES][slots] if SCORES in batch else None,
            wpo_weights=weights,
        )

        means = accelerator.gather(torch.stack(list(metrics.values()))[None]).mean(0)
        for name, mean in zip(metrics, means, strict=True):
            self._metrics["train" if self.model.training else "eval"][name].append(mean)
        if micro_batch.is_regrouped:
            loss = loss * micro_batch.weight
        elif SLOTS in batch and self.model.training:  # TRL has counted a list's best and worst completion only
            self.count_tokens(int(self.accelerator.reduce(batch["attention_mask"][2 * len(slots) :].sum())))
        return (loss, result[1]) if return_outputs else loss

    def pack_batch(self, batch: Batch) -> MicroBatch:
        """One of TRL's own micro-batches, packed if it can be, with the reference's log-probs."""
        groups, ids = self.text_groups(batch), batch["input_ids"]
        packed = pack(groups, ids.size(1), ids.device) if groups and self.policy_pass.packs else None
        return MicroBatch(batch, packed, self.reference_logps(batch, groups, packed))

    def text_groups(self, batch: Batch) -> list[Group] | None:
        """The batch taken apart, if it is right-padded text on every rank."""
        groups = None if self.has_images or self.splits_sequences else groups_of(batch)
        if all(ranks.gather(groups is not None)):
            return groups
        self.policy_pass.fall_back(Obstacles(regrouping="the collator gives more than right-padded text"))
        return None

    def reference_logps(self, batch: Batch, groups: list[Group] | None, packed: PackedBatch | None) -> Tensor:
        reference = self.frozen_reference
        if groups and reference.cache and not self.has_custom_reference:
            return reference.of_groups([groups])[0].to(batch["input_ids"].device)
        if self.precompute_ref_logps and set(REFERENCE) <= set(batch):
            return torch.stack([batch[key] for key in REFERENCE], 1)
        if self.has_custom_reference:
            with reference.active(switch_adapter=False):
                return torch.stack(self.compute_ref_log_probs(reference.wrapped, batch), 1)
        return reference.of_batch(batch, packed)

    def current_objective(self) -> Objective:
        """Built anew for each micro-batch, since a callback may schedule `beta` or `c2_lambda`."""
        return Objective(
            loss_types=self.loss_types,
            loss_weights=self.loss_weights,
            beta=self.beta,
            label_smoothing=self.label_smoothing,
            f_divergence_type=self.f_divergence_type,
            dpop_lambda=self.args.dpop_lambda,
            c2_lambda=self.args.c2_lambda,
            c2_constraint=self.args.c2_constraint,
            c2_norm=self.args.c2_norm,
        )

    # 6. Between steps: logging, evaluating and saving.

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        for values in self._metrics["train" if self.model.training else "eval"].values():
            values[:] = [value.item() if isinstance(value, Tensor) else value for value in values]
        if self.filtered_epochs and logs.get("train_runtime"):  # the Trainer assumes that every epoch is whole
            logs["train_samples_per_second"] = round(self.filtered_epochs.pairs_trained / logs["train_runtime"], 3)
        super().log(logs, start_time)

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        if not self.is_in_train:
            self.inspect_models()
        metrics = super().evaluate(*args, **kwargs)  # type: ignore[arg-type]
        self.frozen_reference.flush()
        return metrics

    def get_eval_dataloader(self, eval_dataset: str | Data | None = None) -> DataLoader[Row]:  # type: ignore[override]
        self.apply_masks()  # `evaluate` may have been given new data
        loader = super().get_eval_dataloader(eval_dataset)  # type: ignore[arg-type]
        if isinstance(eval_dataset, str):
            eval_dataset = cast(Mapping[str, Data], self.eval_dataset)[eval_dataset]
        self.evaluated_rows = cast(Data, self.eval_dataset) if eval_dataset is None else eval_dataset
        return loader

    def evaluation_loop(
        self,
        dataloader: DataLoader[Row],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if self.gold_tracker and description == "Evaluation" and output.metrics is not None:
            reference, size = self.frozen_reference, self.args.per_device_eval_batch_size
            found, replies = self.gold_tracker.measure(
                self.shared_policy,
                self.processing_class,
                cast(Data, self.evaluated_rows),
                lambda prompts, completions: reference.of_samples(prompts, completions, size),
                self.args.max_length,
                self.trained_prompts,
            )
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in found.items()})
            if replies and self.is_in_train and self.args.should_save:
                reward = self.gold_tracker.reward_identity
                write_tracked(self.run_dir, metric_key_prefix, self.state.global_step, replies, reward)
            if self.precompute_ref_logps:
                reference.offload_to_cpu()
        return output

    def save_run(self, checkpoint: Path) -> dict[str, object]:
        if self.filtered_epochs and self.args.should_save:
            self.filtered_epochs.save(checkpoint)
        reference = self.frozen_reference.save(checkpoint, self.args.should_save)
        return {"reference": reference, "first_epoch": self.first_epoch.pairs()}

    # 7. After the last step.

    def write_training_report(self) -> None:
        """Write `displacement.json` and `report.html`, and print the verdict. Every rank must call this."""
        try:
            if not self.sigterm.cut_short:  # else there is no time, and the report is drawn from the checkpoint
                self.save_state()
                self.write_displacement()
            if self.is_world_process_zero():
                if is_replaceable(page := self.run_dir / "report.html"):
                    write_report([self.run_dir], page)
                else:
                    logger.warning("%s is not a report of ours, so it is left as it is.", page)
                print(verdict(self.run_dir))
        except Exception:  # the trained model may be yet to be saved
            logger.exception("Training is done, but the report failed. Retry with `trl-c2dpo report`.")

    def write_displacement(self) -> None:
        def log_ratios(rows: list[Row]) -> Tensor:
            micro_batch = self.pack_batch(self.collate(rows))
            with training_precision(self.accelerator):
                outputs = self.policy_pass(self.model, micro_batch.batch, micro_batch.packed)
            return completion_logps(outputs["log_probs"], micro_batch.batch, self.ld_alpha) - micro_batch.reference

        def of_rows(dataset: Dataset, positions: list[int]) -> list[list[float]]:
            return measure_rows(dataset, positions, args.train_batch_size, log_ratios, "Displacement")

        args, dataset, step = self.args, self.train_dataset, self.state.global_step
        trained = self.filtered_epochs.last_trained if self.filtered_epochs else range(getattr(dataset, "num_rows", 0))
        count, tokenizer = step * self.get_total_train_batch_size(args), text_tokenizer(self.processing_class)
        with inference(self.model):
            found = measure_displacement(dataset, trained, count, self.held_out_sets, of_rows, tokenizer)
        self.frozen_reference.flush()
        start = full_name(str(self.command_settings["model_name_or_path"])) if self.command_settings else None
        found |= {"first_epoch": self.first_epoch.pairs(), "starting_model": start or self.starting_model}
        if args.should_save:
            found["load_best_model_at_end"] = args.load_best_model_at_end
            write_displacement(self.run_dir, step, self.current_objective(), found)

    def create_model_card(  # type: ignore[override]
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write `README.md` in `output_dir`, unless the one there was written or edited by the user."""
        super().create_model_card(model_name, dataset_name, [*([tags] if isinstance(tags, str) else tags or []), TAG])

    def push_to_hub(self, *args: object, **kwargs: object) -> CommitInfo:
        """Upload as [`~transformers.Trainer.push_to_hub`] does, without the files that quote the training data."""
        with ignoring_on_upload(self.args.output_dir, HUB_IGNORE_PATTERNS):
            return super().push_to_hub(*args, **kwargs)  # type: ignore[arg-type]
