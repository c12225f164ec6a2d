"""A folder belongs to one run: no file of another is resumed, replaced or deleted, and no secret is written."""

import copy
import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from datasets import Dataset
from filters import ROWS, by_text, callback
from peft import LoHaConfig, LoraConfig, get_peft_model
from released.make import killed_at
from training import killed, ours, trained, weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback
from trl import RewardConfig, SFTConfig, SFTTrainer

from trl_c2dpo import C2DPOConfig, C2DPOTrainer
from trl_c2dpo.cli import main
from trl_c2dpo.errors import InputError
from trl_c2dpo.report import verdict
from trl_c2dpo.runs import disk
from trl_c2dpo.runs.folder import RunFolder
from trl_c2dpo.runs.identity import FIXED_SETTINGS
from trl_c2dpo.runs.resolved_config import plain
from trl_c2dpo.system import loading

COMMANDS = ["train", "sft", "reward"]
SHORT = '{"max_new_tokens": 4}'
SAVING = {"save_strategy": "steps", "save_steps": 1}
# What a resumed run may change: its length, logging, evaluation, saving, speed and placement, and whatever is known
# by its effect on the model, the data or the step's size.
FREE_SETTINGS = """
    output_dir num_train_epochs max_steps per_device_train_batch_size gradient_accumulation_steps bf16_full_eval
    fp16_full_eval tf32 use_liger_kernel liger_kernel_config use_cache auto_find_batch_size disable_tqdm report_to
    run_name project per_device_eval_batch_size prediction_loss_only batch_eval_metrics enable_jit_checkpoint
    push_to_hub load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip full_determinism
    restore_callback_states_from_checkpoint use_cpu accelerator_config parallelism_config remove_unused_columns
    label_names length_column_name deepspeed debug skip_memory_metrics resume_from_checkpoint local_rank
    model_init_kwargs trust_remote_code padding_free pad_to_multiple_of pad_token eos_token chat_template_path
    pack_pairs write_report ds3_gather_for_generation
""".split()  # noqa: SIM905
FREE_FAMILIES = ("activation_", "gradient_checkpointing", "torch_", "log", "include_", "trackio_", "eval_", "save_")
FREE_FAMILIES += ("hub_", "dataloader_", "ddp_", "fsdp", "do_", "dataset_", "precompute_", "fdpo_")


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "_run.lock"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command in `out`, on the model `a`. The model `b` has the same shape."""
    monkeypatch.chdir(tmp_path)
    tiny.save("a")
    tiny.save("b", seed=1)
    write_rows(tmp_path / "pairs.jsonl", [*tiny.pairs(16), {**tiny.pairs(1)[0], "chosen": ""}])
    common = "--model_name_or_path a --dataset_name pairs.jsonl --output_dir out --per_device_train_batch_size 4 "
    common += "--max_steps 4 --save_steps 1 --save_total_limit 1 --learning_rate 1e-3"
    return lambda command, *flags: main([command, *common.split(), *flags])


def assert_refused(run, capsys, named, *command):
    before = content(Path("out"))
    assert run(*command) == 1
    assert named in capsys.readouterr().err
    assert content(Path("out")) == before


def test_every_setting_is_known_to_change_the_result_or_not():
    names = {field.name for kind in (C2DPOConfig, SFTConfig, RewardConfig) for field in dataclasses.fields(kind)}
    assert {name for name in names if not name.startswith(FREE_FAMILIES)} <= {*FIXED_SETTINGS, *FREE_SETTINGS}
    assert set(FIXED_SETTINGS) <= names


@pytest.mark.parametrize("command", COMMANDS)
def test_the_checkpoints_of_stock_trl_are_left_alone(run, capsys, command):
    args = SFTConfig("out", max_steps=2, use_cpu=True, bf16=False, **SAVING)
    SFTTrainer("b", args, train_dataset=Dataset.from_list([{"text": "a cat"}] * 8)).train()
    assert_refused(run, capsys, "--resume_from_checkpoint out/checkpoint-2", command)


def test_a_stock_checkpoint_that_is_asked_for_is_resumed_and_never_deleted(run):
    args = SFTConfig("out", max_steps=3, use_cpu=True, bf16=False, **SAVING)
    SFTTrainer("a", args, train_dataset=Dataset.from_list([{"text": "a cat"}] * 8)).train()
    assert run("sft", "--resume_from_checkpoint", "out/checkpoint-2") == 0
    left = [str(path) for path in sorted(Path().glob("out/**/checkpoint-*"))]
    assert left == ["out/checkpoint-1", "out/checkpoint-2", "out/checkpoint-4", "out/earlier-1/checkpoint-3"]


@pytest.mark.parametrize("command", COMMANDS)
def test_only_the_same_run_resumes(run, capsys, command):
    assert run(command, "--output_dir", "whole") == 0
    with killed_at(3):
        run(command)
    other = COMMANDS[COMMANDS.index(command) - 1]
    assert_refused(run, capsys, "the method was", other)
    assert_refused(run, capsys, "model_name_or_path was a and is now b", command, "--model_name_or_path", "b")
    assert_refused(run, capsys, "per optimizer step was 4", command, "--per_device_train_batch_size", "2")
    assert_refused(run, capsys, "the adapter was", command, "--use_peft")
    assert_refused(run, capsys, "rms_norm_eps was", command, "--model_init_kwargs", '{"rms_norm_eps": 0.1}')

    # A name does not make a model or a data set the same, nor another.
    shutil.move("a", "moved")
    shutil.move("pairs.jsonl", "moved.jsonl")
    shutil.copytree("b", "a")
    write_rows(Path("pairs.jsonl"), tiny.pairs(16, seed=1))
    model, data = ("--model_name_or_path", "moved"), ("--dataset_name", "moved.jsonl")
    assert_refused(run, capsys, "the starting model has other weights", command, *data)
    assert_refused(run, capsys, "the training data was", command, *model)
    assert run(command, *model, *data) == 0
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert json.loads(Path("out/skipped_train.jsonl").read_text())["row"] == 16


@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_killed_in_its_last_save_takes_no_further_step(run, command):
    assert run(command, "--lr_scheduler_type", "constant", "--max_steps", "3") == 0
    expected = Path("out/model.safetensors").read_bytes()
    Path("out/train_results.json").unlink()
    assert run(command, "--lr_scheduler_type", "constant", "--max_steps", "3") == 0
    assert Path("out/model.safetensors").read_bytes() == expected


def test_a_command_does_not_resume_what_python_began_on_another_model(run, capsys):
    args = C2DPOConfig("out", per_device_train_batch_size=4, max_steps=4, learning_rate=1e-3, use_cpu=True, bf16=False)
    args.save_steps = 1
    killed(C2DPOTrainer("a", args=args, train_dataset=Dataset.from_list(tiny.pairs(16))), step=3)
    assert_refused(run, capsys, "other weights", "train", "--model_name_or_path", "b")
    assert run("train") == 0


@pytest.mark.parametrize(
    ("model", "lora", "named"),
    [({"seed": 1}, {}, "other weights"), ({}, {"lora_alpha": 64}, "lora_alpha was 8 and is now 64")],
)
def test_python_does_not_resume_another_run(tmp_path, model, lora, named):
    def build(model, lora):
        adapter = {"peft_config": LoraConfig(**{"lora_alpha": 8, "target_modules": "all-linear", **lora})}
        return ours(tiny.model(**model), None, tmp_path, adapter, **SAVING)

    killed(build({}, {}), step=3)
    before = content(tmp_path)
    with pytest.raises(InputError, match=named):
        build(model, lora).train(resume_from_checkpoint=True)
    assert content(tmp_path) == before


def test_another_reference_or_other_frozen_weights_are_another_run(tmp_path):
    killed(ours(None, None, tmp_path, **SAVING), step=3)
    with pytest.raises(InputError, match="another reference"):
        ours(None, None, tmp_path, {"ref_model": tiny.model(seed=1)}, **SAVING).train(resume_from_checkpoint=True)
    frozen = tiny.model()
    frozen.lm_head.requires_grad_(False)
    with pytest.raises(InputError, match="the set of trained weights"):
        ours(frozen, None, tmp_path, **SAVING).train(resume_from_checkpoint=True)


def test_a_model_that_was_interrupted_in_memory_resumes_its_own_run(tmp_path):
    model = killed(ours(None, None, tmp_path, **SAVING), step=3).model
    resumed = trained(ours(model, None, tmp_path, **SAVING), resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed), weights(trained(ours())), atol=0, rtol=0)


def test_a_new_python_run_moves_the_earlier_one_aside(tmp_path):
    trained(ours(None, ROWS, tmp_path, {"callbacks": [callback(by_text)]}, write_report=True, **SAVING))
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval/results.json").write_text(json.dumps({"model": str(tmp_path)}))
    before = content(tmp_path)
    trained(ours(tiny.model(seed=1), None, tmp_path, write_report=True, save_total_limit=1, **SAVING))
    assert "What the filter dropped" not in (tmp_path / "report.html").read_text()
    assert "filter" not in verdict(tmp_path) and "filter" in verdict(tmp_path / "earlier-1")
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
    for path, data in before.items():
        if path.parent != tmp_path or path.name not in ("README.md", "_model_card.hash"):
            assert (tmp_path / "earlier-1" / path.relative_to(tmp_path)).read_bytes() == data


def test_a_run_cannot_move_the_checkpoint_that_it_starts_from(tmp_path):
    trained(ours(None, None, tmp_path, **SAVING))
    with pytest.raises(InputError, match="lies in `output_dir`"):
        ours(str(tmp_path / "checkpoint-2"), None, tmp_path, **SAVING).train()
    assert (tmp_path / "checkpoint-2").exists()


@pytest.mark.parametrize("lora", ["false", "true"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_readme_of_the_users_is_kept(run, command, lora):
    Path("out").mkdir()
    Path("out/README.md").write_text("My notes.")
    Path("out/ds_config.json").write_text("{}")
    assert run(command, "--use_peft", lora) == 0
    assert Path("out/README.md").read_text() == "My notes."


def test_our_own_card_is_updated_until_the_user_edits_it(tmp_path):
    trainer, card = trained(ours(None, None, tmp_path, **SAVING)), tmp_path / "README.md"
    trainer.create_model_card(dataset_name="first/data")
    assert "first/data" in card.read_text() and "- c2-dpo" in card.read_text()
    card.write_text(edited := card.read_text() + "My notes.")
    trainer.create_model_card(dataset_name="second/data")
    assert card.read_text() == edited


@pytest.mark.parametrize("name", ["report.html", "chat_template.jinja", "resolved_config.yaml", "skipped_train.jsonl"])
def test_a_file_that_the_run_would_replace_stops_it(run, capsys, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert_refused(run, capsys, name, "train")


def test_check_and_report_replace_a_file_only_when_asked(run):
    assert run("train") == 0
    Path("mine.jsonl").write_text("mine")
    Path("mine.html").write_text("mine")
    assert main(["check", "pairs.jsonl", "--write", "mine.jsonl"]) == main(["report", "out", "-o", "mine.html"]) == 1
    assert Path("mine.jsonl").read_text() == Path("mine.html").read_text() == "mine"
    assert main(["check", "pairs.jsonl", "--write", "mine.jsonl", "--overwrite"]) == main(["report", "out"]) == 0
    assert len(Path("mine.jsonl").read_text().splitlines()) == 16


@pytest.mark.parametrize("command", COMMANDS)
def test_no_secret_of_a_command_reaches_a_file(run, command):
    options = {"token": "hf_SECRET", "proxies": {"https": "http://me:SECRET@127.0.0.1:9"}, "rms_norm_eps": 0.1}
    assert run(command, "--model_init_kwargs", json.dumps(options)) == 0
    assert not [path for path, data in content(Path("out")).items() if b"SECRET" in data]
    assert "rms_norm_eps" in Path("out/resolved_config.yaml").read_text()


def test_no_secret_of_a_script_reaches_a_file_or_a_logger(tmp_path, model_dir):
    class Logger(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            (tmp_path / "logged.json").write_text(args.to_json_string())

    secrets = {"model_init_kwargs": {"token": "hf_SECRET"}, "hub_token": "hf_SECRET"}
    trainer = trained(ours(model_dir, None, tmp_path, {"callbacks": [Logger()]}, **secrets, **SAVING))
    trainer.save_model()
    assert not [path for path, data in content(tmp_path).items() if b"SECRET" in data]
    assert (trainer.args.model_init_kwargs, trainer.args.hub_token) == tuple(secrets.values())


@pytest.mark.parametrize("flags", [[], ["--use_peft"], ["--optim", "rmsprop", "--save_total_limit", "none"]], ids=str)
def test_the_disk_check_is_close_to_what_a_run_writes_and_comes_before_the_model(run, monkeypatch, capsys, flags):
    tiny.save("a", hidden_size=256, intermediate_size=512)
    flags = [*flags, "--lora_r", "128", "--write_report", "false"]
    sizes, rotate = [], RunFolder.rotate

    def size():
        return sum({file.st_ino: file.st_size for file in map(Path.stat, Path("whole").rglob("*"))}.values())

    monkeypatch.setattr(RunFolder, "rotate", lambda *args: sizes.append(size()) or rotate(*args))
    assert run("train", *flags, "--output_dir", "whole") == 0
    peak = max(*sizes, size())

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=peak))
    assert run("train", *flags) == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0.9 * peak))
    monkeypatch.delattr(loading, "load_weights")
    assert run("train", *flags, "--output_dir", "full") == 1
    assert f"which has {0.9 * peak / 1e6:.1f} MB" in capsys.readouterr().err


def test_the_disk_that_the_zephyr_recipe_needs(tmp_path, monkeypatch):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mistral"))
    args = C2DPOConfig(str(tmp_path), use_cpu=True, bf16=True, save_steps=100, save_total_limit=2, max_steps=480)
    args.deepspeed_plugin = object()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200e9))
    with pytest.raises(InputError, match=f"about {7.2417 * (3 * 14 + 2):.1f} GB"):
        disk.require_room(args, model, rows=None, saves_reference=True)


@pytest.mark.parametrize(("c2_lambda", "lines"), [(0.003, 1), (0, 0)])
def test_one_line_says_that_the_penalty_is_on(caplog, c2_lambda, lines):
    trained(ours(c2_lambda=c2_lambda))
    assert caplog.text.count("penalty is on") == caplog.text.count("c2_lambda=0.003") == lines


def test_a_command_that_takes_no_step_is_not_finished(run, capsys):
    tiny.save("proxy", auto=AutoModelForSequenceClassification, num_labels=1, seed=3)
    assert run("train", "--fdpo_reward_model", "proxy", "--fdpo_margin=-99", "--fdpo_generation_kwargs", SHORT) == 1
    assert "No step was taken" in capsys.readouterr().err
    assert Path("out/fdpo/decisions").exists() and not Path("out/train_results.json").exists()


def test_the_proxy_is_known_by_its_content(run, capsys):
    flags = ["--fdpo_margin", "0.01", "--fdpo_generation_kwargs", SHORT, "--fdpo_reward_model"]
    tiny.save("proxy", auto=AutoModelForSequenceClassification, num_labels=1, seed=3)
    with killed_at(3):
        run("train", *flags, "proxy")
    shutil.move("proxy", "moved")
    tiny.save("proxy", auto=AutoModelForSequenceClassification, num_labels=1, seed=4)
    assert_refused(run, capsys, "reward_fingerprint was", "train", *flags, "proxy")
    assert run("train", *flags, "moved") == 0


def test_an_earlier_runs_model_does_not_pass_for_the_new_one(tmp_path, model_dir):
    trained(ours(model_dir, None, tmp_path, {"peft_config": LoraConfig(target_modules=["q_proj"])})).save_model()
    second = trained(ours(tiny.model(seed=1), None, tmp_path))
    second.save_model()
    torch.testing.assert_close(loading.load_policy(tmp_path)[0].state_dict(), second.model.state_dict())
    assert (tmp_path / "earlier-1/adapter_model.safetensors").exists()
    trained(ours(str(tmp_path), None, tmp_path))
    assert (tmp_path / "model.safetensors").exists()  # that run starts from it


@pytest.mark.parametrize(
    "config",
    [LoraConfig(use_dora=True), LoraConfig(modules_to_save=["lm_head"]), LoHaConfig(target_modules=["q_proj"])],
    ids=["dora", "modules_to_save", "loha"],
)
def test_a_new_adapter_is_the_same_start_whatever_its_random_factor(tmp_path, config):
    def build(folder, seed):
        base = tiny.model()
        torch.manual_seed(seed)
        return ours(get_peft_model(base, copy.deepcopy(config)), None, folder, **SAVING)

    killed(build(tmp_path, seed=1), step=3)
    resumed = trained(build(tmp_path, seed=2), resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed), weights(trained(build(None, seed=1))))


@pytest.mark.parametrize("change", [{"lora_alpha": 64}, {"alpha_pattern": {"q_proj": 64}}], ids=str)
def test_an_adapter_under_any_name_is_known_by_all_its_settings(tmp_path, change):
    def build(**lora):
        model = get_peft_model(tiny.model(), LoraConfig(**lora), adapter_name="dpo")
        return ours(model, None, tmp_path, {"ref_model": tiny.model()}, **SAVING)

    killed(build(), step=3)
    with pytest.raises(InputError, match=f"{next(iter(change))} was"):
        build(**change).train(resume_from_checkpoint=True)


def test_a_sampling_setting_that_is_added_makes_another_run(tmp_path):
    def build(**more):
        filter = callback(by_text, generation_kwargs={"max_new_tokens": 4, **more})
        return ours(None, ROWS, tmp_path, {"callbacks": [filter]}, **SAVING)

    killed(build(), step=3)
    with pytest.raises(InputError, match="generation_kwargs was"):
        build(top_k=3).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_stream_is_known_by_its_first_rows(run, capsys, command):
    with killed_at(3):
        run(command, "--dataset_streaming")
    shutil.move("pairs.jsonl", "first.jsonl")
    write_rows(Path("pairs.jsonl"), tiny.pairs(16, seed=1))
    assert_refused(run, capsys, "the start of the training data", command, "--dataset_streaming")
    shutil.move("first.jsonl", "pairs.jsonl")
    assert run(command, "--dataset_streaming") == 0


def test_a_run_that_is_shorter_than_its_checkpoint_is_refused(run, capsys):
    with killed_at(4):
        run("train")
    assert_refused(run, capsys, "at step 3, but this run ends at step 2", "train", "--max_steps", "2")


def test_a_secret_in_a_url_is_not_stored():
    settings = {"datasets": [{"data_files": "https://me:SECRET@host/a.jsonl?access_token=SECRET&raw=1"}]}
    assert plain(settings) == {"datasets": [{"data_files": "https://host/a.jsonl?&raw=1"}]}
