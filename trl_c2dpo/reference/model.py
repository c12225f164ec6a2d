"""The reference model: always the one that the run began with, and asked about each sequence only once."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from trl.trainer.utils import use_adapter

from ..errors import InputError, RunError
from ..forward.batches import Batch, Group, batch_of, completion_logps
from ..forward.packing import PackedBatch, pack
from ..forward.passes import ForwardPass
from ..forward.regrouping import fit
from ..forward.support import depends_on_batch, obstacles_in
from ..internals.fsdp import reshard
from ..internals.shards import has_plain_weights, is_sharded, local_shard, named_weights
from ..runs.checkpoints import Record, SavedReference
from ..system import ranks
from ..system.files import link_or_copy
from ..system.fingerprint import hash_of, output_fingerprint, weights_fingerprint
from ..system.models import adapters_are_new, trained_base_weights, training_precision
from . import weights
from .cache import ReferenceCache, keys_of
from .weights import ADAPTER

logger = logging.getLogger(__name__)

WEIGHTS_FILE, VALUES_FILE = "reference.safetensors", "reference_log_probs.npz"
FILLER = Group.of_sample([0], [0])  # for a rank with nothing to do, while others need its shards


@dataclass(frozen=True)
class ReferenceOptions:
    is_policy: bool  # the policy with its adapter switched off, and not a model of its own
    is_synced: bool
    may_pack: bool
    may_use_buckets: bool
    ld_alpha: float | None
    pad_token_id: int
    pad_to_multiple_of: int


class Reference:
    """Gives reference log-probabilities as `[prompts, completions]`. Every rank must make the same calls."""

    def __init__(self, wrapped: nn.Module, accelerator: Accelerator, options: ReferenceOptions) -> None:
        self.wrapped, self.accelerator, self.options = wrapped, accelerator, options
        self.model = accelerator.unwrap_model(wrapped, keep_torch_compile=False)
        self.fingerprint: str | None = None  # of the weights, while they are fixed
        self.starting_fingerprint: str | None = None  # also of weights that will be synced
        self.cache: ReferenceCache | None = None
        self.saved_weights: Path | None = None
        self.identify()

    # What the model is.

    def identify(self) -> None:
        """Look at the model as it is now, hash it, and open the cache that belongs to it."""
        model, options, backend = self.model, self.options, self.accelerator.distributed_type
        self.parameters = list(named_weights(model).values())
        # FSDP1, tensor parallelism and offloading hide the weights from us, so their reference runs as in TRL.
        is_fsdp1 = backend == DistributedType.FSDP and not self.accelerator.is_fsdp2
        self.has_plain_weights = not is_fsdp1 and has_plain_weights(model)
        obstacles = obstacles_in(model, training=False)
        if not (self.has_plain_weights and options.may_use_buckets):
            obstacles = obstacles._replace(buckets="the model is sharded or compiled")
        self.forward = ForwardPass(model, "auto" if options.may_pack else False, obstacles, options.pad_to_multiple_of)
        self.is_sharded = is_sharded(model)
        self.can_offload = (
            self.has_plain_weights
            and not (options.is_policy or self.is_sharded or backend == DistributedType.DEEPSPEED)
            and not getattr(model, "is_quantized", False)
            and len({parameter.device for parameter in self.parameters}) == 1
        )
        if not self.has_plain_weights:
            return
        adapters_off = set(model.peft_config) - {ADAPTER} if options.is_policy else set()
        found = ranks.gather(weights_fingerprint(model, adapters_off))
        if len(set(found)) > 1:
            raise InputError(
                "The ranks hold different models, so they would train against different references. Call "
                "`transformers.set_seed` before you build or resize the model."
            )
        self.starting_fingerprint, self.weight_sample = found[0], self.sample_weights()
        if options.is_synced:
            return
        self.fingerprint = found[0]
        # Ranks may differ in hooks, and must agree on what is cached.
        outputs = ranks.gather(None if depends_on_batch(model) else output_fingerprint(model, found[0], adapters_off))
        key = hash_of([outputs[0], self.precision]) if all(outputs) else None
        if key != (self.cache and self.cache.identity):
            self.cache = ReferenceCache(key) if key else None
        if key is None:
            logger.info("The reference's log-probs are not cached: they depend on hooks, custom code or the batch.")

    @property
    def precision(self) -> list[object]:
        # DeepSpeed and FSDP2 cast the weights, where autocast leaves them.
        casts = (
            "fsdp2" if self.accelerator.is_fsdp2 else self.accelerator.distributed_type == DistributedType.DEEPSPEED
        )
        matmul = [backend.matmul.fp32_precision for backend in (torch.backends.cuda, torch.backends.mkldnn)]
        return [self.accelerator.device.type, self.accelerator.mixed_precision, casts, matmul]

    def sample_weights(self) -> Tensor:
        """A few of a separate reference's weights: enough to notice a callback that updates it during the run."""
        if self.options.is_policy:
            return torch.zeros(0)
        parts = [local_shard(p).flatten()[:16] for p in self.parameters[:: len(self.parameters) // 32 + 1]]
        return torch.cat([part.float().cpu() for part in parts]).nan_to_num()

    def forget_if_changed(self) -> None:
        if self.fingerprint and any(ranks.gather(not self.sample_weights().equal(self.weight_sample))):
            logger.info("The reference changes during the run, so its log-probs are no longer cached.")
            self.fingerprint = self.cache = None

    def require_frozen_base(self) -> None:
        if self.options.is_policy and self.has_plain_weights and (names := trained_base_weights(self.model)):
            raise RunError(
                f"{names[0]} was unfrozen during the run, so the reference, which shares it, would drift. Unfreeze it "
                "before you call `train`, or pass a `ref_model`."
            )

    # Running it.

    @contextlib.contextmanager
    def active(self, switch_adapter: bool = True) -> Iterator[None]:
        if self.can_offload and self.model.device.type != self.accelerator.device.type:
            self.model.to(self.accelerator.device)
        with contextlib.ExitStack() as stack:
            # Switching adapters makes every weight of the active one trainable, and no other.
            flags = [(p, p.requires_grad) for p in self.parameters] if self.options.is_policy else []
            stack.callback(_set_requires_grad, flags)
            if self.options.is_policy and switch_adapter:
                stack.enter_context(use_adapter(self.model, ADAPTER if ADAPTER in self.model.peft_config else None))
            if self.accelerator.is_fsdp2:
                _set_requires_grad(flags)  # its first forward pass fixes the gradients' precision by them
                stack.callback(reshard, self.model)
            if self.model.training:
                self.model.eval()
                stack.callback(self.model.train, self.options.is_policy)
            with torch.no_grad(), training_precision(self.accelerator):
                yield

    def offload_to_cpu(self) -> None:
        """Move a separate reference to the CPU until it is next needed."""
        if self.can_offload:
            self.model.to("cpu")

    def of_batch(self, batch: Batch, packed: PackedBatch | None) -> Tensor:
        """Run the model on a batch as it stands."""
        with self.active():
            outputs = self.forward(self.wrapped, batch, packed)
        return completion_logps(outputs["log_probs"], batch, self.options.ld_alpha)

    def of_groups(self, batches: Sequence[Sequence[Group]], are_samples: bool = False) -> list[Tensor]:
        """One result per batch of groups, on the CPU. The model runs once for each batch that has something new.

        Samples will not come again, so they are not cached. `ld_alpha` does not apply to them.
        """
        self.forget_if_changed()
        ld_alpha = None if are_samples else self.options.ld_alpha
        known = self.cache.values if self.cache and not are_samples else {}
        keys = {group: keys_of(group, ld_alpha) for groups in batches for group in groups}
        missing = [[group for group in groups if not all(key in known for key in keys[group])] for groups in batches]
        missing = [groups for groups in missing if groups]
        runs_alone = self.has_plain_weights and not self.is_sharded
        calls = len(missing) if runs_alone else max(ranks.gather(len(missing)))
        with self.active() if calls else contextlib.nullcontext():
            results = [self.run(groups, ld_alpha) for groups in missing + [[FILLER]] * (calls - len(missing))]
        new = {
            key: value
            for groups, result in zip(missing, results, strict=False)
            for group, values in zip(groups, result.tolist(), strict=True)
            for key, value in zip(keys[group], values, strict=False)
        }
        for found in ranks.gather(new):
            known.update({key: value for key, value in found.items() if key not in known})
        rows = ([torch.tensor([known[key] for key in keys[group]]) for group in groups] for groups in batches)
        return [torch.nn.utils.rnn.pad_sequence(values, batch_first=True) for values in rows]

    def of_samples(self, prompts: list[list[int]], completions: list[list[int]], batch_size: int) -> list[float]:
        """The log-probability of each sampled completion. Every rank passes, and gets, the whole list."""
        groups = [Group.of_sample(*sample) for sample in zip(prompts, completions, strict=True)]
        longest, mine = max((len(group.ids[0]) for group in groups), default=1), ranks.my_share(groups)
        batches = fit(mine, batch_size * longest * (2 if self.forward.packs else 1))
        found = {
            group: values[0]
            for batch, result in zip(batches, self.of_groups(batches, are_samples=True), strict=True)
            for group, values in zip(batch, result.tolist(), strict=True)
        }
        return ranks.in_order(ranks.gather([found[group] for group in mine]), len(groups))

    def run(self, groups: Sequence[Group], ld_alpha: float | None) -> Tensor:
        device = self.accelerator.device
        padded = batch_of(groups, self.options.pad_token_id, self.options.pad_to_multiple_of)
        batch = {key: value.to(device) for key, value in padded.items()}
        packed = pack(groups, batch["input_ids"].size(1), device) if self.forward.packs else None
        return completion_logps(self.forward(self.wrapped, batch, packed)["log_probs"], batch, ld_alpha)

    # Storing it.

    def flush(self) -> None:
        if self.cache and self.accelerator.is_local_main_process:
            self.cache.flush()

    def save(self, checkpoint: Path, writes: bool) -> SavedReference:
        """Put the reference in a checkpoint, and return what `restore` needs beside the files."""
        self.forget_if_changed()
        tensors = weights.own_tensors(self.model, self.options.is_policy) if self.has_plain_weights else {}
        path, earlier = checkpoint / WEIGHTS_FILE, self.saved_weights if self.fingerprint else None
        if tensors and all(ranks.gather(not writes or (earlier is not None and earlier.exists()))):
            if writes and earlier:
                link_or_copy(earlier, path)
        elif tensors:
            weights.save(tensors, path, writes)
        self.saved_weights = path
        self.flush()
        if self.cache and writes:  # computed again in other batches, they would differ in the last bits
            self.cache.write(checkpoint / VALUES_FILE)
        return {"fingerprint": self.fingerprint, "cache": self.cache.identity if self.cache else None}

    def restore(self, checkpoint: Path, record: Record | None, is_later_state: bool) -> bool:
        """Become the reference of the run that wrote `checkpoint`. Returns whether any weights were replaced.

        `is_later_state` says that the model was handed over already trained by that run.
        """
        if record is None or "reference" not in record:
            if self.options.is_synced or is_later_state:
                raise InputError(
                    f"{checkpoint} was written by stock TRL and does not hold its reference. Pass the model that the "
                    "run began with as `model`; a run with `sync_ref_model` cannot be resumed exactly."
                )
            return False
        saved, path, is_policy = record["reference"], checkpoint / WEIGHTS_FILE, self.options.is_policy
        # Nothing else in format 1 identifies the starting model. A new adapter's base is checked below.
        if record["format_version"] == 1 and not is_later_state and not (is_policy and adapters_are_new(self.model)):
            self.require_fingerprint(checkpoint, saved)
        if not (self.has_plain_weights and (saved["fingerprint"] or path.exists())):
            self.require_unchanged(checkpoint, is_later_state)
        differs = self.has_plain_weights and (self.fingerprint is None or self.fingerprint != saved["fingerprint"])
        if differs and path.exists():
            logger.info("The reference is the original run's, from %s.", path)
            weights.load(weights.own_tensors(self.model, is_policy), path)
        elif differs and is_policy and ADAPTER in self.model.peft_config:
            self.model.delete_adapter(ADAPTER)  # TRL made it from the trained adapter that was handed over
        if differs:
            self.identify()
        self.require_fingerprint(checkpoint, saved)
        self.saved_weights = path
        if self.cache and self.cache.identity == saved["cache"]:
            self.cache.read(checkpoint / VALUES_FILE)
        return differs

    def require_unchanged(self, checkpoint: Path, is_later_state: bool) -> None:
        """For a reference that was not saved, or cannot be written to: it must still be what the run began with."""
        is_base = self.options.is_policy and ADAPTER not in self.model.peft_config
        if self.options.is_synced:
            why, advice = "was synced during the run", "Start a new run from the checkpoint, in another `output_dir`"
        elif is_later_state and not is_base:
            why, advice = "would be a copy of the trained model", "Pass the model that the run began with as `model`"
        else:
            return
        raise InputError(
            f"Cannot resume from {checkpoint}: the reference {why}, and it cannot be restored. Only one process, DDP, "
            f"DeepSpeed and FSDP2 save and load it, and release 0.1.0 did not under FSDP2. {advice}."
        )

    def require_fingerprint(self, checkpoint: Path, saved: SavedReference) -> None:
        if saved["fingerprint"] and self.fingerprint != saved["fingerprint"]:
            raise InputError(
                f"{checkpoint} was trained against another reference: the starting model or its precision has "
                "changed. Pass the model that the run began with, or start a new run in another `output_dir`."
            )


def _set_requires_grad(flags: list[tuple[nn.Parameter, bool]]) -> None:
    for parameter, flag in flags:
        if parameter.requires_grad != flag:
            parameter.requires_grad_(flag)
