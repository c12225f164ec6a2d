"""`trl-c2dpo train`: its settings, its launchers, and what it does after a kill."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import launch
import psutil
import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file

from trl_c2dpo.cli import COMMANDS, hardware, main
from trl_c2dpo.cli.old_keys import OLD_KEYS
from trl_c2dpo.cli.settings import parse
from trl_c2dpo.errors import InputError

ROOT = Path(__file__).parents[1]
NEEDED = ["--model_name_or_path", "no/model", "--dataset_name", "no/data", "--output_dir", "out"]


@pytest.fixture
def flags(tmp_path, model_dir):
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.pairs(40)))
    return ["--model_name_or_path", model_dir, "--dataset_name", str(tmp_path / "pairs.jsonl")]


def settings(tmp_path, text, *flags):
    (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse("train", ["--config", str(tmp_path / "run.yaml"), *NEEDED, *flags], "trl_c2dpo:C2DPOConfig")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_type_it(tmp_path, encoding):
    text = "learning_rate: 5e-7\r\nsave_strategy: no\r\npack_pairs: false\r\nloss_type: ipo\r\n"
    text += "beta: 1\r\nrun_name: 2024\r\nmax_length: 9\r\nbf16: no\r\n"
    args = settings(tmp_path, text.encode(encoding), "--c2_lambda", "0", "--max_length", "none").args
    got = args.learning_rate, args.save_strategy, args.pack_pairs, args.loss_type, args.run_name, args.max_length
    assert got == (5e-7, "no", False, ["ipo"], "2024", None) and args.c2_lambda == 0


@pytest.mark.parametrize(
    ("text", "flags", "named"),
    [
        ("c2_lamda: 1", [], "Did you mean `c2_lambda`"),
        ("beta: 1", ["--c2-lamda", "1"], "Did you mean `c2_lambda`"),
        ("c2_lambda: -1", [], "`c2_lambda` is -1"),
        ("beta: 0,1", [], "beta.*0,1"),
        ("beta: [1]", [], "`beta` takes one value"),
        ("max_steps: [1, 2]", [], "`max_steps` takes one value"),
        ("beta: 1\nbeta: 2", [], "line 2: `beta` is set twice"),
        ("beta:1", [], "space after each colon"),
        ("beta: 1\n\tseed: 1", [], "not valid YAML"),
        (
            "max_prompt_length: 5\nwarmup_ratio: 0.1\nrpo_alpha: 1",
            [],
            "(?s)`max_length`.*`warmup_steps`.*sigmoid, sft",
        ),
    ],
)
def test_bad_settings_name_the_fix(tmp_path, text, flags, named):
    with pytest.raises(InputError, match=named):
        settings(tmp_path, text, *flags)


def test_the_old_keys_are_really_gone(tmp_path):
    assert not set(OLD_KEYS) & set(settings(tmp_path, "beta: 1").values)


def test_errors_have_no_traceback(tmp_path, capsys, flags):
    assert main(["train", "--config", "zephyr"]) == 1
    assert main(["train", *flags, "--model_name_or_path", str(tmp_path), "--output_dir", str(tmp_path / "out")]) == 1
    printed = capsys.readouterr().err
    assert "zephyr_c2dpo" in printed and "Cannot load the model" in printed and "Traceback" not in printed


def test_help_loads_no_library():
    code = """
import contextlib, sys
from trl_c2dpo.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_finished_run_is_kept_and_its_config_repeats_it(tmp_path, capsys, monkeypatch, flags, model_dir):
    monkeypatch.setenv("HF_TOKEN", "")
    command = ["train", *flags, "--output_dir", str(tmp_path / "a"), "--max_steps", "2", "--hub_token", "hf_secret"]
    assert main(command) == 0
    before = (tmp_path / "a/model.safetensors").read_bytes()
    assert not [path for path in (tmp_path / "a").rglob("*.*") if b"hf_secret" in path.read_bytes()]
    assert main([*command, "--learning_rate", "1"]) == 1 and "finished run" in capsys.readouterr().err
    assert main([*command, "--output_dir", model_dir]) == 1 and "already holds a model" in capsys.readouterr().err
    assert (
        main(["train", "--config", str(tmp_path / "a/resolved_config.yaml"), "--output_dir", str(tmp_path / "b")]) == 0
    )
    assert before == (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()

    (tmp_path / "a/train_results.json").unlink()  # as if killed during the last save
    other = tiny.save(tmp_path / "other", seed=1)
    assert main([*command, "--model_name_or_path", other]) == 1 and "model_name_or_path was" in capsys.readouterr().err
    assert main(command) == 0 and before == (tmp_path / "a/model.safetensors").read_bytes()


def test_a_mixture_keeps_text_as_text_and_holds_out_the_same_rows(tmp_path):
    rows = [{"prompt": f"{n}?", "chosen": "1969-07-20", "rejected": "1996-07-20"} for n in range(20)]
    (tmp_path / "dates.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    mixture = [{"path": "json", "data_files": str(tmp_path / "dates.jsonl")}, {"path": str(tmp_path / "dates.jsonl")}]
    job = settings(tmp_path, yaml.safe_dump({"datasets": mixture, "test_split_size": 0.25, "eval_strategy": "epoch"}))
    (train, held_out, _), (_, again, _) = job.datasets(), job.datasets()
    assert len(train) == 30 and set(train["chosen"]) == {"1969-07-20"} and held_out[:] == again[:]


def test_the_zephyr_recipe_under_a_bare_accelerate_launch(tmp_path, flags):
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "scripts/train.py",
        "--config",
        "recipes/zephyr_c2dpo.yaml",
    ]
    environment = {**os.environ, "HF_HOME": str(tmp_path / "no-accelerate-config")}
    done = subprocess.run(
        [*command, *flags, "--output_dir", tmp_path], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / "model.safetensors").exists()


def test_zero3_in_bf16_with_no_launcher(tmp_path, flags):
    """What a machine with one GPU does."""
    command = [sys.executable, ROOT / "scripts/train.py", "--config", "zephyr_c2dpo", "--use_cpu", "--bf16", *flags]
    command += ["--deepspeed", ROOT / "recipes/zero3.json", "--logging_steps", "1", "--output_dir", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(list(tmp_path.glob("checkpoint-3/global_step3/*optim_states.pt"))) == 1
    assert load_file(tmp_path / "model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
    first = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"][0]
    assert first["c2/penalty"] / 2e-4 < 1e-3  # a reference rounded to bf16 would give about 0.05


@pytest.mark.parametrize(
    ("text", "variables", "spreads"),
    [
        ("beta: 1", {}, True),
        ("use_cpu: true", {}, False),
        ("model_init_kwargs: {device_map: auto}", {}, False),
        ("beta: 1", {"ACCELERATE_MIXED_PRECISION": "no"}, False),
    ],
)
def test_several_gpus_get_a_process_each_unless_the_user_said_otherwise(
    tmp_path, monkeypatch, text, variables, spreads
):
    started = []
    eight = SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 8), accelerator=torch.accelerator)
    monkeypatch.setattr(hardware, "torch", eight)
    monkeypatch.setattr(os, "execv", lambda program, argv: started.append(argv))
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings(tmp_path, text)
    assert [argv[-len(NEEDED) :] for argv in started] == [NEEDED] * spreads


def test_a_run_begun_from_a_checkpoint_goes_on_from_its_own(tmp_path, flags, caplog):
    command = ["train", *flags, "--max_steps", "4", "--save_steps", "1", "--write_report", "false"]
    assert main([*command, "--output_dir", str(tmp_path / "a")]) == 0
    command += ["--resume_from_checkpoint", str(tmp_path / "a/checkpoint-1"), "--output_dir", str(tmp_path / "b")]
    assert main(command) == 0
    (tmp_path / "b/train_results.json").unlink()
    assert main(command) == 0 and f"Resuming from {tmp_path}/b/checkpoint-4" in caplog.text
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_a_zero3_rank_is_killed_and_the_same_command_finishes_the_run(tmp_path, flags):
    recipe = [
        "--config",
        "zephyr_c2dpo",
        *flags,
        "--learning_rate",
        "0.05",
        "--optim",
        "sgd",
        "--num_train_epochs",
        "8",
    ]
    recipe += ["--gradient_accumulation_steps", "1", "--save_steps", "4", "--write_report", "false"]
    command = [
        ROOT / "scripts/train.py",
        *recipe,
        "--per_device_train_batch_size",
        "4",
        "--output_dir",
        tmp_path / "two",
    ]
    with subprocess.Popen(launch.command(*command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and not (tmp_path / "two/checkpoint-8").exists():
            time.sleep(0.005)
        psutil.Process(first.pid).children()[-1].send_signal(signal.SIGKILL)
        assert first.wait(timeout=120) != 0
    assert "Resuming from" in launch.run(*command)
    assert len(list(tmp_path.glob("two/checkpoint-40/global_step40/*optim_states.pt"))) == 2
    assert main(["train", *recipe, "--output_dir", str(tmp_path / "one")]) == 0
    two, one = (load_file(tmp_path / name / "model.safetensors") for name in ("two", "one"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_reads_a_config_and_names_an_unknown_key(tmp_path, capsys, command):
    (tmp_path / "run.yaml").write_text("no_such_key: 1")
    assert main([command, "--config", str(tmp_path / "run.yaml")]) == 1
    assert "`no_such_key` is not a" in capsys.readouterr().err


def test_check_evaluate_and_report_take_their_flags_from_a_file(tmp_path, flags):
    model, data, out = flags[1], flags[3], str(tmp_path / "eval")
    configs = {
        "check": {"data": data, "write": str(tmp_path / "clean.jsonl")},
        "evaluate": {"model": model, "dataset_name": data, "output_dir": out, "max_new_tokens": 2, "max_prompts": 9},
        "report": {"runs": [out], "output": str(tmp_path / "page.html")},
    }
    for command, config in configs.items():
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
        override = ["--max_prompts", "3"] if command == "evaluate" else []
        assert main([command, "--config", str(tmp_path / "run.yaml"), *override]) == 0
    assert len((tmp_path / "clean.jsonl").read_text().splitlines()) == 40
    assert "on 3 prompts" in (tmp_path / "page.html").read_text()
