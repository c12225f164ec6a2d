"""The reference is the model as handed over, and cached log-probs are keyed on what determines them."""

import math
import os
import shutil
import struct
from pathlib import Path

import pytest
import tiny
import torch
import xxhash
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from training import assert_same_run, killed, logged, ours, stock, trained, weights
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SyncRefModelCallback

from trl_c2dpo.errors import InputError
from trl_c2dpo.internals import overridden
from trl_c2dpo.reference.model import Reference
from trl_c2dpo.system.fingerprint import weights_fingerprint

LN_2 = pytest.approx(math.log(2), abs=1e-5)
SAVING = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 2, "c2_lambda": 0.01}


@pytest.fixture
def computed(monkeypatch):
    """Grows by one entry for each pair that a reference model is run on."""
    pairs, run = [], Reference.run
    monkeypatch.setattr(Reference, "run", lambda self, groups, alpha: pairs.extend(groups) or run(self, groups, alpha))
    return pairs


def first_loss(trainer):
    return logged(trained(trainer), "loss")[0]


@pytest.mark.parametrize("precompute", [False, True])
def test_a_model_changed_in_memory(model_dir, precompute):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    assert first_loss(ours(model_dir, precompute_ref_log_probs=precompute)) == LN_2
    model.lm_head.weight.data *= 5
    assert first_loss(ours(model, precompute_ref_log_probs=precompute)) == LN_2


def test_a_model_that_was_trained_before_is_the_new_reference():
    assert first_loss(ours(trained(ours(bf16=True)).model)) == LN_2


@pytest.mark.parametrize("pack_pairs", ["auto", False])
@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        ("llama", {"attention_dropout": 0.5}),
        ("gptj", {"attn_pdrop": 0.5}),
        ("opt", {"dropout": 0.5, "ffn_dim": 32}),
        ("falcon", {"hidden_dropout": 0.5, "attention_dropout": 0.5}),
    ],
    ids=str,
)
def test_no_dropout_survives(kind, rates, pack_pairs):
    trainer = ours(tiny.model(kind, **rates), pack_pairs=pack_pairs)
    assert first_loss(trainer) == LN_2
    assert all(getattr(trainer.model.config, name) == rate for name, rate in rates.items())


def test_lora_that_trains_the_base_biases():
    adapter = {"peft_config": LoraConfig(target_modules="all-linear", bias="all")}
    mine = trained(ours(tiny.model("gpt_neox"), trainer=adapter, c2_lambda=0))
    assert_same_run(
        mine, trained(stock(tiny.model("gpt_neox"), trainer={**adapter, "ref_model": tiny.model("gpt_neox")}))
    )


def test_lora_that_trains_the_base_biases_of_a_saved_or_wrapped_model(tmp_path):
    folder, config = tiny.save(tmp_path, "gpt_neox"), LoraConfig(target_modules="all-linear", bias="all")
    for model, extras in ((folder, {"peft_config": config}), (get_peft_model(tiny.model("gpt_neox"), config), {})):
        reference = trained(ours(model, trainer=extras)).ref_model
        torch.testing.assert_close(reference.state_dict(), tiny.model("gpt_neox").state_dict())


def test_a_reference_that_a_callback_updates_is_not_cached():
    settings = {"num_train_epochs": 2, "ref_model_sync_steps": 2}
    mine = ours(c2_lambda=0, **settings)
    mine.add_callback(SyncRefModelCallback(mine.ref_model, mine.accelerator))
    assert_same_run(trained(mine), trained(stock(sync_ref_model=True, **settings)))
    assert_same_run(trained(ours(c2_lambda=0)), trained(stock()))


def test_each_pair_that_is_used_is_computed_once(computed):
    trained(ours(max_steps=1))
    assert len(computed) == 4
    trained(ours(num_train_epochs=3))
    assert len(computed) == 11


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.01, "beta": 0.5, "c2_lambda": 1, "seed": 7, "loss_type": "hinge"},
        {"per_device_train_batch_size": 5, "precompute_ref_log_probs": True, "max_length": None},
        {"rows": tiny.pairs(11)[:3:-1], "pack_pairs": False},
        {"trainer": {"peft_config": LoraConfig(r=2, target_modules="all-linear", modules_to_save=["norm"])}},
    ],
    ids=["objective", "batch", "data", "lora"],
)
def test_what_does_not_determine_a_log_prob_does_not_miss_the_cache(computed, change):
    trained(ours())
    first = trained(ours(**change)).state.log_history[0]
    assert len(computed) == 11
    assert first["displacement/chosen"] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ({}, {"ld_alpha": 0.3}),
        ({}, {"bf16": True}),
        ({}, {"max_length": 24}),
        ({"seed": 1}, {}),
        ({"rms_norm_eps": 0.1}, {}),
    ],
    ids=str,
)
def test_what_determines_a_log_prob_does(computed, model, change):
    trained(ours(max_length=None))
    first = trained(ours(tiny.model(**model), **{"max_length": None, **change})).state.log_history[0]
    assert len(computed) > 11
    assert (first["displacement/chosen"], first["displacement/rejected"]) == pytest.approx((0, 0), abs=1e-4)


def test_tf32_has_its_own_cache(computed):
    trained(ours())
    with overridden(torch.backends.cuda.matmul, fp32_precision="tf32"):
        assert first_loss(ours()) == LN_2 and len(computed) == 22


def test_a_reference_changed_after_construction_is_noticed():
    other = tiny.model(seed=1).state_dict()
    trainer = ours(precompute_ref_log_probs=True, c2_lambda=0)
    trainer.ref_model.load_state_dict(other)
    assert_same_run(trained(trainer), trained(stock(trainer={"ref_model": tiny.model(seed=1)})))
    assert first_loss(ours()) == LN_2


@pytest.mark.parametrize(
    "damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:-260] + b"\1" * 40 + x[-220:]]
)
def test_a_damaged_cache_is_computed_again(computed, caplog, damage):
    expected = trained(ours())
    (path,) = Path(os.environ["TRL_C2DPO_CACHE"]).rglob("*.npz")
    path.write_bytes(damage(path.read_bytes()))
    assert_same_run(trained(ours()), expected, skip=())
    assert len(computed) == 22 and "is damaged" in caplog.text


def test_evaluating_new_data_after_precomputing():
    new = Dataset.from_list(tiny.pairs(5, seed=3))
    expected = trained(stock()).evaluate(new)
    got = trained(ours(precompute_ref_log_probs=True, c2_lambda=0)).evaluate(new)
    assert got["eval_rewards/chosen"] == pytest.approx(expected["eval_rewards/chosen"], abs=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"precompute_ref_log_probs": True}, {"sync_ref_model": True, "ref_model_sync_steps": 1}], ids=str
)
@pytest.mark.parametrize("handed_over", ["the first model", "the checkpoint"])
def test_a_resumed_run_has_the_original_reference(tmp_path, settings, handed_over):
    expected = trained(ours(**SAVING, **settings))
    killed(ours(None, None, tmp_path, **SAVING, **settings), step=5)
    shutil.rmtree(os.environ["TRL_C2DPO_CACHE"])
    shutil.rmtree(tmp_path / "checkpoint-2")
    model = str(tmp_path / "checkpoint-4") if handed_over == "the checkpoint" else None
    resumed = trained(ours(model, None, tmp_path, **SAVING, **settings), resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed), weights(expected), atol=0, rtol=0)


@pytest.mark.parametrize("starts_trained", [False, True])
def test_resuming_with_the_checkpoints_adapter_as_the_model(tmp_path, starts_trained):
    def start():
        return get_peft_model(
            tiny.model(), LoraConfig(target_modules="all-linear", init_lora_weights=not starts_trained)
        )

    expected = trained(ours(start(), **SAVING))
    killed(ours(start(), None, tmp_path, **SAVING), step=3)
    model = PeftModel.from_pretrained(tiny.model(), tmp_path / "checkpoint-2", is_trainable=True)
    resumed = trained(ours(model, None, tmp_path, **SAVING), resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed), weights(expected))


def test_resuming_an_adapter_on_another_base_is_refused(tmp_path):
    adapter = {"peft_config": LoraConfig(target_modules="all-linear")}
    killed(ours(None, None, tmp_path, adapter, **SAVING), step=3)
    with pytest.raises(InputError, match="another reference"):
        ours(tiny.model(seed=1), None, tmp_path, adapter, **SAVING).train(resume_from_checkpoint=True)


def test_qlora_in_bf16_moves_every_weight_and_resumes(tmp_path):
    folder = tiny.save(tmp_path / "model", "gpt_neox")

    def run(output_dir):
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
        extras = {"peft_config": LoraConfig(target_modules="all-linear"), "quantization_config": quantization}
        settings = {"bf16": True, "optim": "adamw_torch", "learning_rate": 5e-6, "precompute_ref_log_probs": True}
        return ours(folder, None, output_dir, extras, **settings, **SAVING)

    killed(run(tmp_path / "run"), step=3)
    resumed = trained(run(tmp_path / "run"), resume_from_checkpoint=True)
    start = weights(whole := run(None))
    torch.testing.assert_close(weights(resumed), weights(trained(whole)), atol=0, rtol=0)
    assert all((start[name] != p).float().mean() > 0.5 for name, p in weights(whole).items())


def test_a_checkpoint_resumes_after_an_upgrade_that_adds_config_keys(tmp_path):
    killed(ours(None, None, tmp_path, **SAVING), step=3)
    resumed = trained(ours(tiny.model(new_option=1), None, tmp_path, **SAVING), resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed), weights(trained(ours(**SAVING))))


def test_the_stored_fingerprint_is_that_of_format_1():
    layer = torch.nn.Linear(3, 2, bias=False)
    layer.weight.data = torch.arange(6.0).view(2, 3)
    content = xxhash.xxh3_128_hexdigest(struct.pack("<6f", *range(6)))
    expected = f'[["weight", "torch.float32 (2, 3) {content}", null]]'
    assert weights_fingerprint(layer) == xxhash.xxh3_128_hexdigest(expected.encode())


def test_checkpoints_share_one_copy_of_the_reference(tmp_path):
    trained(ours(None, None, tmp_path, **SAVING))
    assert [path.stat().st_nlink for path in tmp_path.glob("checkpoint-*/reference.safetensors")] == [3, 3, 3]


@pytest.mark.parametrize(
    ("settings", "from_checkpoint", "words"),
    [
        ({"sync_ref_model": True, "ref_model_sync_steps": 1}, False, "was synced"),
        ({}, True, "copy of the trained model"),
    ],
)
def test_a_reference_that_cannot_be_restored_refuses_to_resume(
    tmp_path, model_dir, monkeypatch, settings, from_checkpoint, words
):
    """As under FSDP1 and tensor parallelism, whose weights cannot be read."""
    monkeypatch.setattr("trl_c2dpo.reference.model.has_plain_weights", lambda model: False)
    settings |= {"save_strategy": "steps", "save_steps": 1}
    killed(ours(model_dir, None, tmp_path, **settings), 2)
    model = str(tmp_path / "checkpoint-1") if from_checkpoint else model_dir
    with pytest.raises(InputError, match=words):
        ours(model, None, tmp_path, **settings).train(resume_from_checkpoint=True)
    if from_checkpoint:
        assert trained(ours(model_dir, None, tmp_path, **settings), resume_from_checkpoint=True).state.global_step == 3
