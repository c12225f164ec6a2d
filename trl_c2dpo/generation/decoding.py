"""Running a causal model one token at a time over a batch whose rows leave when they are done."""

import inspect
from collections.abc import Sequence

import psutil
import torch
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..errors import InputError
from ..internals.shards import gathered_bytes
from ..system.batching import by_length
from ..system.models import Model, tokens_per_forward
from .attention import without_copies

KeysAndValues = tuple[torch.Tensor, torch.Tensor]


def pad_left(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their attention mask."""
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows], device=device)
    return ids, _mask([len(row) for row in rows], width, device)


def _mask(lengths: Sequence[int], width: int, device: torch.device) -> torch.Tensor:
    return (torch.arange(width, 0, -1, device=device) <= torch.tensor(lengths, device=device)[:, None]).long()


class LogitsFunction:
    """Calls a model on left-padded rows, with the arguments that its architecture takes."""

    def __init__(self, model: Model) -> None:
        if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
            raise InputError("Sampling does not support prompt tuning or prefix tuning. Use LoRA or a full model.")
        self.model = model
        base = model.get_base_model() if isinstance(model, PeftModel) else model
        uncompiled = extract_model_from_parallel(base, keep_torch_compile=False)
        self.parameters = inspect.signature(type(uncompiled).forward).parameters

    def __call__(
        self, ids: torch.Tensor, mask: torch.Tensor, keep: int = 1, **options: object
    ) -> tuple[torch.Tensor, Cache]:
        """The logits of the last `keep` positions, and the cache. `mask` also covers the cached positions."""
        if "position_ids" in self.parameters:
            options["position_ids"] = (mask.cumsum(-1)[:, -ids.shape[1] :] - 1).clamp_min(0)
        if "logits_to_keep" in self.parameters:
            options["logits_to_keep"] = keep
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            options["output_router_logits"] = False
        with without_copies(self.model):
            output = self.model(input_ids=ids, attention_mask=mask, return_dict=True, **options)
        return output.logits[:, -keep:], output.get("cache")


class Decoding:
    """A batch being decoded with the model's own cache, of any kind. `logits` are for each row's next token."""

    mask_grows = True

    def __init__(self, forward: LogitsFunction, prompts: Sequence[Sequence[int]]) -> None:
        self.forward = forward
        ids, self.mask = pad_left(prompts, forward.model.device)
        logits, self.cache = forward(ids, self.mask, use_cache=True)
        self.logits = logits[:, 0]
        if not _keys_and_values(self.cache):
            # A purely recurrent model takes a mask of the new tokens alone.
            self.mask, self.mask_grows = self.mask[:, -1:], False

    def advance(self, tokens: list[int]) -> None:
        if self.mask_grows:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        ids = torch.tensor(tokens, device=self.mask.device)[:, None]
        logits, self.cache = self.forward(ids, self.mask, cache=self.cache, use_cache=True)
        self.logits = logits[:, 0]

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows only, in this order."""
        self.mask = self.mask[rows]
        self.cache.reorder_cache(torch.tensor(rows, device=self.mask.device))  # type: ignore[arg-type]


class PreallocatedDecoding(Decoding):
    """A batch whose cache holds only keys and values, so that it can be allocated once and changed in place.

    Each distinct prompt is prefilled once, in a group of prompts of similar length.
    """

    def __init__(self, forward: LogitsFunction, prompts: Sequence[Sequence[int]], new_tokens: int) -> None:
        self.forward = forward
        device, width = forward.model.device, max(map(len, prompts))
        self.mask = _mask([len(prompt) for prompt in prompts], width, device)
        self.cache = DynamicCache()
        self.layers: list[_PreallocatedLayer] = []
        rows_of: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows_of.setdefault(tuple(prompt), []).append(row)
        distinct = list(rows_of)
        for group in by_length([len(prompt) for prompt in distinct], tokens_per_forward(forward.model)):
            # A cache made without a config keeps all positions. A sliding window is still applied, by the mask.
            logits, cache = forward(
                *pad_left([distinct[i] for i in group], device), cache=DynamicCache(), use_cache=True
            )
            pieces = _keys_and_values(cache)
            if not self.layers:
                self.layers = [_PreallocatedLayer(piece, len(prompts), width, new_tokens) for piece in pieces]
                self.cache.layers = list(self.layers)
                self.logits = logits.new_empty(len(prompts), logits.shape[-1])
            copies = [(place, row) for place, i in enumerate(group) for row in rows_of[distinct[i]]]
            sources, targets = torch.tensor(copies).T
            self.logits[targets] = logits[sources, 0]
            for layer, piece in zip(self.layers, pieces, strict=True):
                layer.fill(targets, piece, sources)

    def keep(self, rows: list[int]) -> None:
        mask = self.mask[rows]
        self.mask = mask[:, -int(mask.sum(-1).max()) :]
        moves = [(row, place) for place, row in enumerate(rows) if row != place]
        sources, targets = torch.tensor(moves, dtype=torch.long, device=mask.device).view(-1, 2).T
        for layer in self.layers:
            layer.shrink(sources, targets, *self.mask.shape)


class _PreallocatedLayer(DynamicLayer):
    """Keys and values as a window on storage with room for the whole completion, so that no step copies it."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, like: KeysAndValues, rows: int, width: int, new_tokens: int) -> None:
        super().__init__()
        _, values = like
        # Under autocast the keys come in float32, and attention would cast all of them again at each step.
        self.storage = [
            values.new_empty(rows, states.shape[1], width + new_tokens, states.shape[3]) for states in like
        ]
        self.is_initialized, self.device = True, values.device
        self._set_window(rows, 0, width)
        self.keys.zero_()
        self.values.zero_()

    def _set_window(self, rows: int, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.keys, self.values = (states[:rows, :, start:end] for states in self.storage)

    def fill(self, targets: torch.Tensor, piece: KeysAndValues, sources: torch.Tensor) -> None:
        for states, new in zip((self.keys, self.values), piece, strict=True):
            states[targets, :, -new.shape[2] :] = new[sources].to(states.dtype)

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: object, **__: object) -> KeysAndValues:
        self._set_window(len(key_states), self.start, self.end + 1)
        self.keys[:, :, -1:], self.values[:, :, -1:] = key_states, value_states
        return self.keys, self.values

    def shrink(self, sources: torch.Tensor, targets: torch.Tensor, rows: int, width: int) -> None:
        """Move rows `sources` to `targets`, then keep the first `rows` rows and the last `width` positions."""
        sources, targets = sources.to(self.device), targets.to(self.device)
        for states in (self.keys, self.values):
            states[targets] = states[sources]
        self._set_window(rows, self.end - width, self.end)


class Decoder:
    """Sizes and starts the batches of one model. A one-token trial forward shows its cache's kind and size."""

    def __init__(self, model: Model) -> None:
        self.forward = LogitsFunction(model)
        trial = Decoding(self.forward, [[0]])
        if not isinstance(trial.cache, Cache):
            raise InputError(f"Sampling does not support `{model.config.model_type}`, which has no standard cache.")
        self.attention_only = type(trial.cache) is DynamicCache and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and getattr(layer, "is_initialized", False)
            for layer in trial.cache.layers
        )
        self.token_bytes = _bytes(_keys_and_values(trial.cache))
        # Recurrent states, and the logits with their working copies.
        self.row_bytes = _bytes([vars(layer) for layer in trial.cache.layers]) + 16 * trial.logits.numel()
        if not self.attention_only:
            # All prompts are read in one forward, whose activations must fit too.
            self.token_bytes += 128 * model.config.get_text_config().hidden_size
        # A step's fixed cost, as bytes read: the weights, or Python's overhead where that takes longer.
        self.step_bytes = max(gathered_bytes(model), 2**26 if model.device.type == "cpu" else 2**34)
        self.memory = _free_memory(model) // 2

    def capacity(self, lengths: Sequence[int], new_tokens: int) -> int:
        """How many of the prompts with these lengths, which are in falling order, to decode together.

        A batch ends when memory is full, or when reading its padding would cost more than the steps of another batch.
        """
        fit = self.memory // (self.row_bytes + (lengths[0] + new_tokens) * self.token_bytes)
        padding = 0
        for count, length in enumerate(lengths):
            padding += (lengths[0] - length) * self.token_bytes
            if count >= fit or padding > self.step_bytes:
                return max(1, count)
        return len(lengths)

    def start(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> Decoding:
        return (
            PreallocatedDecoding(self.forward, prompts, new_tokens)
            if self.attention_only
            else Decoding(self.forward, prompts)
        )


def _keys_and_values(cache: Cache | None) -> list[KeysAndValues]:
    """Those of each attention layer. Recurrent layers have none."""
    layers = getattr(cache, "layers", [])
    return [(layer.keys, layer.values) for layer in layers if getattr(layer, "keys", None) is not None]


def _bytes(value: object) -> int:
    if isinstance(value, dict):
        return _bytes(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _free_memory(model: Model) -> int:
    if model.device.type in ("cpu", "mps"):
        # Larger batches are no faster here, and the memory is shared with other ranks and programs.
        return min(psutil.virtual_memory().available // 2, max(2**31, gathered_bytes(model)))
    torch.accelerator.empty_cache()
    devices = {parameter.device for parameter in model.parameters() if parameter.device.type == model.device.type}
    return min(torch.accelerator.get_memory_info(device)[0] for device in devices)
