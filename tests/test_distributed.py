"""Two real ranks of DDP, of ZeRO-3 and of FSDP2, against one process."""

import functools
import math
import os
from pathlib import Path

import launch
import pandas as pd
import pytest
import scenarios
import torch
from peft import LoraConfig

from trl_c2dpo.system.loading import load_policy

COMPARED = (
    "loss",
    "grad_norm",
    "num_tokens",
    "rewards/margins",
    "c2/penalty",
    "displacement/chosen",
    "fdpo/kept",
    "eval_loss",
    "eval_gold_reward",
    "eval_kl",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    scenarios.prepare(folder)
    return folder


@pytest.fixture(scope="module", params=["ddp", "zero3", "fsdp2"])
def results(request, folder):
    return launched(request.param, folder)


@pytest.fixture(scope="module", params=["zero3", "fsdp2"])
def sharded(request, folder):
    return launched(request.param, folder)


@pytest.fixture(scope="module")
def fsdp2(folder):
    return launched("fsdp2", folder)


@functools.cache
def launched(backend, folder):
    environment = {**os.environ, "TRL_C2DPO_CACHE": str(folder / f"{backend}-cache")}
    environment.update(scenarios.zero3_environment(folder) if backend == "zero3" else {})
    launch.run(scenarios.__file__, backend, folder, env=environment)
    return {"backend": backend, **torch.load(folder / f"{backend}.pt")}


def test_the_ranks_are_real(results):
    """The last figures are the shares of a weight that a rank holds, in the policy and in the reference."""
    wrapper = {"ddp": "DistributedDataParallel", "zero3": "DeepSpeedEngine", "fsdp2": "FSDPLlamaForCausalLM"}
    assert results["setup"] == [wrapper[results["backend"]], 2, [1, 1] if results["backend"] == "ddp" else [0.5, 0.5]]


@pytest.mark.parametrize("name", scenarios.scenarios(Path()))
def test_two_ranks_equal_one_process(results, folder, tmp_path, name):
    trainer = scenarios.build(tmp_path, **scenarios.scenarios(folder)[name])
    trainer.train()
    expected, got = scenarios.outcome(trainer), results[name]
    torch.testing.assert_close(got["weights"], expected["weights"], atol=5e-6, rtol=1e-4)
    assert got["forward"] == expected["forward"]
    if name != "lists":
        assert next(entry["loss"] for entry in got["logs"] if "loss" in entry) == pytest.approx(math.log(2), abs=1e-5)
    for key in COMPARED + (() if name in ("padded", "lists") else ("entropy",)):
        mine, theirs = ([entry[key] for entry in run["logs"] if key in entry] for run in (got, expected))
        assert mine == pytest.approx(theirs, rel=1e-3, abs=1e-4), key


@pytest.mark.parametrize("name", ["synced", "filtered", "filtered lora", "uneven"])
def test_a_resumed_run_is_the_same_run(results, name):
    whole, resumed = results[name], results[f"{name} resumed"]
    torch.testing.assert_close(resumed["weights"], whole["weights"], atol=1e-7, rtol=0)
    assert [x.get("fdpo/kept") for x in resumed["logs"]] == [x.get("fdpo/kept") for x in whole["logs"]]


def test_the_ranks_recompute_the_same_layers(results):
    first, second = results["capped, partly recomputed"]["recomputed"]
    assert first == second and set(first) == {True, False}


def test_ranks_with_unequal_or_no_work_do_not_hang(results):
    assert any(entry.get("fdpo/kept", 0) % 4 for entry in results["uneven"]["logs"])
    assert results["one row"]["logs"][-1]["step"] == 3
    assert results["rebalanced"]["logs"][-1]["step"] == 2


def test_a_reward_that_fails_on_one_rank_stops_both(results):
    assert [("ZeroDivisionError" in message) for message in results["errors"]] == [True, True]


@pytest.mark.parametrize("kind", ["stopping", "mixed"])
def test_sampling_from_the_shards_gives_the_same_samples(sharded, folder, kind):
    gathered, in_lockstep = (
        pd.read_parquet(folder / sharded["backend"] / f"{kind} {way}/fdpo/decisions")
        for way in ("gathered", "from shards")
    )
    assert gathered["sample"].str.len().nunique() > 3 and len(gathered) > 7
    pd.testing.assert_frame_equal(in_lockstep, gathered)
    torch.testing.assert_close(sharded[f"{kind} from shards"]["weights"], sharded[f"{kind} gathered"]["weights"])
    assert sharded["one row from shards"]["logs"][-1]["step"] == 3


@pytest.mark.parametrize(
    ("name", "model", "more"),
    [
        ("wrapped", "model", {}),
        ("early optimizer", "model", {}),
        ("multimodal", "multimodal", {"max_steps": 1}),
        ("loaded once", "tied", {}),
        ("lora loaded once", "model", {"trainer": {"peft_config": LoraConfig(r=4, target_modules="all-linear")}}),
    ],
)
def test_fsdp2s_own_options_change_nothing(fsdp2, folder, tmp_path, name, model, more):
    trainer = scenarios.build(tmp_path, str(folder / model), **more)
    trainer.train()
    torch.testing.assert_close(fsdp2[name]["weights"], scenarios.outcome(trainer)["weights"], atol=5e-6, rtol=1e-4)
    assert fsdp2[name]["forward"] == {"packs": name != "multimodal", "regroups": True}


def test_a_wrapping_that_would_train_the_head_on_one_ranks_gradient_is_refused(fsdp2):
    assert "wrapped the output layer by itself" in fsdp2["each matrix"]


@pytest.mark.parametrize("name", ["sharded state", "adamw lora", "unused tower"])
def test_fsdp2_resumes_adamw_exactly_and_saves_a_model_that_loads(fsdp2, folder, name):
    weights = fsdp2[name]["weights"]
    torch.testing.assert_close(fsdp2[f"{name} resumed"]["weights"], weights, atol=0, rtol=0)
    loaded = dict(load_policy(folder / "fsdp2" / name)[0].named_parameters())
    torch.testing.assert_close({key: loaded[key].data for key in weights}, weights, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["bf16", "bf16 lora"])
def test_fsdp2_in_bf16_packs_and_keeps_master_weights(fsdp2, name):
    losses = [entry["loss"] for entry in fsdp2[name]["logs"] if "loss" in entry]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[-1] < losses[0]
    assert fsdp2[name]["forward"] == {"packs": True, "regroups": True}
    assert {weight.dtype for weight in fsdp2[name]["weights"].values()} == {torch.float32}


def test_fsdp2_fills_the_references_cache(fsdp2, folder):
    assert (
        list((folder / "fsdp2-cache").rglob("*.npz"))
        and (folder / "fsdp2/filtered/checkpoint-2/reference.safetensors").exists()
    )
