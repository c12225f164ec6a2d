"""Runs that must come out the same on one process and on two. `scenarios.py ddp|zero3|fsdp2 FOLDER` is one rank."""

import copy
import json
import sys
from pathlib import Path
from unittest import mock

import families
import launch
import tiny
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from filters import ROWS, SHORT, by_text, callback
from peft import LoraConfig, get_peft_model
from training import KillAt, Killed, ours
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trl_c2dpo.errors import InputError, RunError
from trl_c2dpo.generation.shared_policy import Lockstep
from trl_c2dpo.internals.shards import local_shard, named_weights, whole_value
from trl_c2dpo.internals.zero3 import gather_zero3_params
from trl_c2dpo.system import ranks

SAVING = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 2}
SHARDS = {"ds3_gather_for_generation": False}


def prepare(folder):
    tiny.save(folder / "model")
    tiny.save(folder / "other", seed=1)
    tiny.save(folder / "mixed", "lfm2", eos_token_id=list(range(2, 40)))
    tiny.save(folder / "stopping", eos_token_id=list(range(2, 40)))
    families.model("qwen3_5").save_pretrained(folder / "multimodal")
    tiny.save(folder / "tied", tie_word_embeddings=True)
    families.model("gemma2").save_pretrained(folder / "capped")
    tiny.save(folder / "reward", seed=2, auto=AutoModelForSequenceClassification, num_labels=1)


def drop_four(row, text):
    return float(row % 6 == 0)


def scenarios(folder):
    """Each gives the arguments of `ours`. All have whole batches, which the ranks would otherwise fill up."""
    model, lora = str(folder / "model"), LoraConfig(r=4, target_modules="all-linear")
    held_out = {"eval_dataset": Dataset.from_list(tiny.pairs(4, seed=5))}
    tracked = {
        "eval_gold_reward_model": str(folder / "reward"),
        "eval_generation_kwargs": SHORT,
        "eval_strategy": "epoch",
    }
    lists = [
        {"prompt": row["prompt"], "responses": [row["chosen"], *[" so"] * (n % 2), row["rejected"]]}
        for n, row in enumerate(ROWS)
    ]

    def changed_in_memory():
        loaded = AutoModelForCausalLM.from_pretrained(model)
        with gather_zero3_params([loaded.lm_head.weight], write=True):
            loaded.lm_head.weight.data *= 3
        return loaded

    def with_unfrozen_norms():
        torch.manual_seed(0)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), copy.deepcopy(lora))
        for name, parameter in adapted.named_parameters():
            parameter.requires_grad |= "norm" in name
        return adapted

    return {
        "full": {"model": model, "trainer": held_out, "write_report": True, **tracked},
        "padded": {"model": model, "pack_pairs": False},
        "sorted": {"model": str(folder / "mixed")},
        "capped, partly recomputed": {"model": str(folder / "capped"), "activation_memory_gb": 0.002},
        "precomputed": {"model": model, "precompute_ref_log_probs": True, "precompute_ref_batch_size": 5},
        "another precomputed": {"model": str(folder / "other"), "precompute_ref_log_probs": True},
        "in memory": {"model": changed_in_memory},
        "unfrozen": {"model": with_unfrozen_norms},
        "trained head": {"model": model, "trainer": {"peft_config": LoraConfig(r=4, modules_to_save=["lm_head"])}},
        "lists": {"model": model, "rows": lists, "loss_type": "plackett_luce"},
        "synced": {"model": model, "sync_ref_model": True, "ref_model_sync_steps": 1, **SAVING},
        "filtered": {"model": model, "filter": drop_four, **SAVING},
        "filtered from shards": {"model": model, "filter": drop_four, "trainer": held_out, **tracked, **SHARDS},
        "filtered lora": {
            "model": model,
            "filter": drop_four,
            "trainer": {"peft_config": lora},
            "precompute_ref_log_probs": True,
            **SAVING,
        },
    }


def build(output_dir, model, filter=None, trainer=None, rows=ROWS, new_tokens=4, **settings):
    callbacks = [callback(filter, generation_kwargs={"max_new_tokens": new_tokens})] if filter else []
    trainer = {**copy.deepcopy(trainer or {}), "callbacks": callbacks}
    torch.manual_seed(0)
    settings = {
        "per_device_train_batch_size": 4 // ranks.world_size(),
        "c2_lambda": 0.01,
        "gradient_accumulation_steps": 3,
        **settings,
    }
    return ours(model if isinstance(model, str) else model(), rows, output_dir, trainer, **settings)


def outcome(trainer):
    weights = {}
    for name, parameter in named_weights(trainer.model).items():
        if parameter.requires_grad:
            with whole_value(parameter) as value:
                weights[name] = value.clone()
    recomputed = ranks.gather([layer.gradient_checkpointing for layer in trainer.policy_pass.layers])
    forward = {"packs": trainer.policy_pass.packs, "regroups": trainer.regroups}
    return {"weights": weights, "logs": trainer.state.log_history, "recomputed": recomputed, "forward": forward}


def sampling(run, folder, uneven):
    """Replies that end at all lengths, from an attention model and a recurrent mix, each way."""
    for kind in ("stopping", "mixed"):
        spec = {**uneven, "model": str(folder / kind), "rows": ROWS[:7], "num_train_epochs": 2, "new_tokens": 12}
        run(f"{kind} gathered", {**spec, "ds3_gather_for_generation": True})
        with mock.patch("trl_c2dpo.generation.shared_policy.free_memory", lambda _: 1e9 * ranks.rank()):
            with mock.patch("trl_c2dpo.generation.shared_policy.Lockstep", wraps=Lockstep) as lockstep:
                run(f"{kind} from shards", spec)
            assert lockstep.called


def fsdp2_only(run, folder, uneven, results):
    plain = {"model": uneven["model"], "optim": "adamw_torch", "learning_rate": 1e-3, **SAVING}
    lora = {"trainer": {"peft_config": LoraConfig(r=4, target_modules="all-linear")}}
    wrapped = {"fsdp_config": {"activation_checkpointing": True}, "activation_checkpointing": False}
    sharded = {"fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}, "sync_ref_model": True}
    run("multimodal", {"model": str(folder / "multimodal"), "max_steps": 1})
    run("early optimizer", {"model": uneven["model"]}, before=lambda trainer: trainer.create_optimizer())
    try:
        run(
            "each matrix",
            {"model": uneven["model"], "fsdp_config": {"transformer_layer_cls_to_wrap": ["Linear"]}},
        )
    except InputError as error:
        results["each matrix"] = str(error)
    run("wrapped", {"model": uneven["model"], **wrapped})
    unused = {"model": str(folder / "multimodal"), "filter": by_text, "fsdp_config": sharded["fsdp_config"], **SHARDS}
    resumed = {"sharded state": sharded | {"ref_model_sync_steps": 1}, "adamw lora": lora, "unused tower": unused}
    for name, spec in resumed.items():
        run(name, plain | spec).save_model()
        run(f"{name} resumed", plain | spec, stop=3)
        run(f"{name} resumed", plain | spec, resume=True)

    frugal = {"fsdp_config": {"cpu_ram_efficient_loading": True}}
    run("loaded once", {"model": str(folder / "tied"), **frugal})
    run("lora loaded once", {"model": uneven["model"], **lora, **frugal})

    AcceleratorState._reset_state()
    for name, more in {"bf16": {}, "bf16 lora": lora | {"model_init_kwargs": {"dtype": "bfloat16"}}}.items():
        run(name, {**uneven, "model": str(folder / "tied"), "bf16": True, "num_train_epochs": 1, **more})
    AcceleratorState._reset_state()


def main(backend, folder):
    placement = {"ddp_backend": "gloo", "use_cpu": backend != "zero3"}
    if backend == "fsdp2":
        launch.allow_fsdp_on_cpu()
        placement |= {"fsdp": True, "fsdp_config": {"version": 2}}
    ours(str(folder / "model"), **placement)  # starts the process group
    results = {}

    def run(name, spec, resume=None, stop=None, before=lambda trainer: None):
        trainer = build(folder / backend / name, **copy.deepcopy(placement) | spec)
        trainer.add_callback(KillAt(stop))
        before(trainer)
        try:
            trainer.train(resume_from_checkpoint=resume)
        except Killed:
            return None
        results[name] = outcome(trainer)
        return trainer

    for name, spec in scenarios(folder).items():
        trainer = run(name, spec)
        if "save_steps" in spec:
            first = spec["model"] if "trainer" in spec else str(folder / backend / name / "checkpoint-2")
            run(f"{name} resumed", {**spec, "model": first}, str(folder / backend / name / "checkpoint-2"))
        if name == "full":
            models = trainer.model, trainer.frozen_reference.model
            held = [local_shard(named_weights(model)["lm_head.weight"]).numel() / (264 * 32) for model in models]
            results["setup"] = [type(trainer.model_wrapped).__name__, ranks.world_size(), held]

    # Unequal work: odd numbers of pairs, cut mid-epoch; then a rank with nothing to sample; then one rank failing.
    uneven = {
        "model": str(folder / "model"),
        "filter": by_text,
        "rows": ROWS[:23],
        **SAVING,
        "num_train_epochs": 3,
        "gradient_accumulation_steps": 2,
    }
    run("uneven", uneven)
    run("uneven resumed", uneven, stop=5)
    run("uneven resumed", uneven, resume=True)
    run("one row", {**uneven, "rows": ROWS[:1], "filter": lambda row, text: -1.0})
    if backend != "ddp":
        run("one row from shards", {**uneven, "rows": ROWS[:1], "filter": lambda row, text: -1.0, **SHARDS})
        sampling(run, folder, uneven)
    if backend == "fsdp2":
        fsdp2_only(run, folder, uneven, results)
    run("rebalanced", {"model": uneven["model"], "train_sampling_strategy": "batch_rebalance"})
    try:
        run("failing", {**uneven, "filter": lambda row, text: 1 / (row - 1)})
    except RunError as error:
        results["errors"] = ranks.gather(str(error))
    if ranks.rank() == 0:
        torch.save(results, folder / f"{backend}.pt")


def zero3_environment(folder):
    config = json.loads((Path(__file__).parents[1] / "recipes/zero3.json").read_text())
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    (folder / "zero3.json").write_text(json.dumps(config))
    return {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(folder / "zero3.json"),
        "ACCELERATE_DEEPSPEED_ZERO3_INIT": "true",
    }


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
