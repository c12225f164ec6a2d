"""llama.cpp's server on loopback, with a Llama model that is converted here."""

import contextlib
import json
import subprocess
import time
import urllib.request

import gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_c2dpo.cli.hardware import free_port


def convert(name, path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    ids = range(config.vocab_size)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    special = tokenizer.added_tokens_decoder
    writer.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in ids])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, where transformers rotates halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serving(name, folder):
    convert(name, folder / "model.gguf")
    port = free_port()
    flags = f"--alias served --host 127.0.0.1 --port {port} --threads 1 --parallel 4 --ctx-size 1024 --jinja"
    with subprocess.Popen(["llama-server", "--model", folder / "model.gguf", *flags.split()]) as server:
        try:
            while True:
                assert server.poll() is None
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
