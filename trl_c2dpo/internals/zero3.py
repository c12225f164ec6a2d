"""Loading, gathering and generating with weights that DeepSpeed ZeRO-3 may have sharded."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn
from transformers.integrations import deepspeed as integration
from trl.models.utils import add_hooks, remove_hooks


def is_zero3(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def gather_zero3_params(tensors: Sequence[Tensor], write: bool = False) -> contextlib.AbstractContextManager[object]:
    """Gather `tensors` on every rank for the block. With `write`, rank 0's values go back to the shards."""
    sharded = [tensor for tensor in tensors if is_zero3(tensor)]
    if not sharded:
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if write else None)


@contextlib.contextmanager
def gather_for_generation(wrapped: nn.Module | None, model: nn.Module) -> Iterator[None]:
    """Inside, each rank may call `model` as often as it likes. Every rank must enter."""
    parameters = list(model.parameters())
    # TRL's own context for this does not restore the hooks after an error, and misses the one on the root module.
    with gather_zero3_params(parameters):
        remove_hooks(wrapped)
        try:
            training = model.training
            with torch.no_grad():  # that hook communicates during the first two calls
                model.eval()
                for _ in range(2):
                    model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=parameters[0].device))
                model.train(training)
            yield
        finally:
            add_hooks(wrapped)


@contextlib.contextmanager
def generating_from_shards(
    wrapped: nn.Module | None, model: nn.Module, kind_of: Callable[[Mapping[str, Tensor]], int]
) -> Iterator[None]:
    """Call `model` past its engine. Calls whose keyword arguments are of another `kind_of` may use other modules."""
    from deepspeed.runtime.zero.parameter_offload import ensure_zero_ordered_dict

    optimizer = getattr(wrapped, "optimizer")  # noqa: B009
    offload = getattr(optimizer, "parameter_offload", optimizer)
    kinds: list[int] = []

    def forget_trace() -> None:
        """ZeRO-3 gathers a weight that is read outside its own module only if it has not prefetched it."""
        if not (coordinator := offload.get_param_coordinator()).is_invalid_trace():
            coordinator._invalidate_trace()
        offload.partition_all_parameters()

    def look_for_such_weights(enabled: bool) -> None:  # as the engine's own forward does
        for module in model.modules():
            ensure_zero_ordered_dict(module)
            module._parameters._in_forward = enabled  # type: ignore[attr-defined]

    def before(module: nn.Module, args: object, kwargs: Mapping[str, Tensor]) -> None:
        if kinds != [kind_of(kwargs)]:
            kinds[:] = [kind_of(kwargs)]
            forget_trace()
        look_for_such_weights(True)

    with (
        model.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        model.register_forward_hook(lambda *_: look_for_such_weights(False), always_call=True),
    ):
        yield
    forget_trace()


@contextlib.contextmanager
def unpartitioned() -> Iterator[None]:
    """Hide ZeRO-3 and FSDP from `from_pretrained`, which would leave each rank a shard or no weights at all."""
    config = integration._hf_deepspeed_config_weak_ref  # transformers 5 can set and unset it, but not return it
    integration.unset_hf_deepspeed_config()
    try:
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        integration._hf_deepspeed_config_weak_ref = config
