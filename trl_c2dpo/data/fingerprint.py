"""Hashes of a model and its tokenizer, by which resumed work and caches check that neither has changed."""

from peft.tuners.tuners_utils import BaseTunerLayer

from ..internals.shards import has_plain_weights
from ..system.fingerprint import hash_of, weights_fingerprint
from ..system.models import Model, ProcessingClass, position_limit, text_tokenizer
from .tokens import encode_replies


def tokenizer_fingerprint(processing_class: ProcessingClass) -> str:
    """A hash of what turns text into tokens. It holds no library's version or defaults."""
    tokenizer = text_tokenizer(processing_class)
    # Shows the normalizer, the merges and the tokens that are added.
    probe = encode_replies(processing_class, ["Naïve  TOKENS, 12345:\n"], [" don't 東京."])
    return hash_of([tokenizer.get_vocab(), processing_class.chat_template or tokenizer.chat_template, probe])


def content_fingerprint(model: Model, processing_class: ProcessingClass) -> str:
    """A hash of the weights and of what decides their input. Checkpoints store it, so it must stay as it is."""
    scales = [getattr(layer, "scaling", None) for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    text = tokenizer_fingerprint(processing_class)
    weights = weights_fingerprint(model) if has_plain_weights(model) else model.config.name_or_path  # offloaded
    return hash_of([weights, scales, text, position_limit(model.config)])
