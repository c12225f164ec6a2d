"""Tiny random models, a byte tokenizer and made-up pairs. Nothing here needs a network."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["a", "be", "cat", "do", "egg", "fig", "go", "hat", "ink", "jam"]
SHAPE = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXTRAS = {
    "gptj": {"rotary_dim": 4},
    "gemma": {"head_dim": 8},
    "gemma3_text": {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": {"head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def tokenizer(chat=True):
    """One token per byte, after `<pad>` (0), `<|im_start|>` (1) and `<|im_end|>` (2, the end of sequence)."""
    special = ["<pad>", "<|im_start|>", "<|im_end|>"]
    vocabulary = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    result = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<|im_end|>")
    result.chat_template = CHAT_TEMPLATE if chat else None
    return result


def model(kind="llama", seed=0, auto=AutoModelForCausalLM, **config):
    settings = {**SHAPE, **EXTRAS.get(kind, {}), **config}
    if kind in ("gpt2", "gptj", "gpt_neox"):
        del settings["num_key_value_heads"]
    torch.manual_seed(seed)
    return auto.from_config(AutoConfig.for_model(kind, **settings))


def save(folder, kind="llama", chat=True, **options):
    model(kind, **options).save_pretrained(folder)
    tokenizer(chat).save_pretrained(folder)
    return str(folder)


def pairs(count=16, seed=0):
    """Distinct plain-text pairs of uneven lengths."""
    rng = random.Random(seed)

    def text(most):
        return "".join(" " + rng.choice(WORDS) for _ in range(rng.randint(1, most)))

    return [{"prompt": f"{i}{text(6)}:", "chosen": text(6) + ".", "rejected": text(6) + "!"} for i in range(count)]
