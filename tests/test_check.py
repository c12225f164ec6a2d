import json
import subprocess
import sys

import pytest
import tiny

from trl_c2dpo.cli import main

ROWS = [
    {"q": "Tea?", "good": "Yes please", "bad": "No", "id": "007"},
    {"q": "Tea?", "good": "No", "bad": "Yes please", "id": "008"},
    {"q": "Jam?", "good": "", "bad": "No", "id": "009"},
    {"q": "Egg?", "good": "Only if boiled", "bad": "No", "id": "010"},
    {"q": "Egg?", "good": "Only if boiled", "bad": "No", "id": "011"},
]
MAPPING = ["--dataset_columns", "prompt=q,chosen=good,rejected=bad"]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def data(tmp_path):
    write(tmp_path / "data/train.jsonl", ROWS)
    write(tmp_path / "data/test.jsonl", [{**ROWS[0], "q": "Fig?"}, {**ROWS[0], "q": "Egg? "}])
    return tmp_path / "data"


@pytest.fixture
def check(capsys):
    def run(*argv, status=0):
        assert main(["check", *map(str, argv)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_findings(check, data, tmp_path):
    shown = check(data, *MAPPING, "--output_dir", tmp_path / "out")
    assert "train: 4 of 5 rows are usable (standard, explicit prompt; from q, good, bad)" in shown
    assert "1 skipped: chosen is empty (row 2)" in shown
    assert "Repeated pairs: 1 (row 4)" in shown
    assert "other order: 1 (rows 0 and 1)" in shown
    assert "also trained on: 1 (row 1)" in shown
    assert "longer in 75% of pairs and shorter in 25% (mean characters: chosen 10, rejected 4)" in shown
    assert json.loads((tmp_path / "out/skipped_train.jsonl").read_text())["row"] == 2
    assert "also trained on: 1" in check(data / "train.jsonl", *MAPPING, "--eval_data", data / "test.jsonl")


@pytest.mark.parametrize(
    ("mode", "example"), [("keep_start", "'Tea?[[Yes plea]]'"), ("keep_end", "'?[[Yes please<|im_end|>]]'")]
)
def test_tokens_need_no_weights(check, data, tmp_path, mode, example):
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    shown = check(data, *MAPPING, "--model", tmp_path / "model", "--max_length", 12, "--truncation_mode", mode)
    assert ["chosen", "11", "13", "15", "15"] in [line.split() for line in shown.splitlines()]
    assert "of 4 of 4 usable pairs (20.8% of their tokens in all). The longest has 19 tokens." in shown
    assert example in shown
    assert "'Tea?[[No<|im_end|>]]'" in shown


def test_write_saves_explicit_prompts(check, data, tmp_path, model_dir):
    check(data, *MAPPING, "--write", tmp_path / "clean.jsonl", "--model", model_dir)
    assert [json.loads(line) for line in (tmp_path / "clean.jsonl").read_text().splitlines()] == [
        {"prompt": row["q"], "chosen": row["good"], "rejected": row["bad"], "id": row["id"]}
        for row in ROWS
        if row["good"]
    ]
    assert "4 of 4 rows" in check(tmp_path / "clean.jsonl")


def test_write_never_changes_the_source(check, data):
    before = (data / "train.jsonl").read_text()
    for source in (data, data / "train.jsonl"):
        assert "would change the data" in check(source, *MAPPING, "--write", data / "train.jsonl", status=1)
    assert (data / "train.jsonl").read_text() == before


def test_fails_when_training_would(check, data, model_dir):
    assert "The columns are `q`, `good`, `bad`, `id`" in check(data, status=1)
    assert "the prompt fills max_length=3" in check(data, *MAPPING, "--model", model_dir, "--max_length", 3, status=1)
    (data / "test.jsonl").write_text("{}\n{")
    assert "test.jsonl, line 2" in check(data, *MAPPING, status=1)


def test_data_cannot_drive_the_terminal(check, tmp_path, model_dir):
    write(tmp_path / "a.jsonl", [{"prompt": "\x1b[2J", "chosen": "a", "rejected": "b"}])
    assert "\x1b" not in check(tmp_path / "a.jsonl", "--model", model_dir)


def test_without_a_model_torch_is_not_imported(data):
    argv = ["check", str(data), *MAPPING]
    program = f"import sys, trl_c2dpo.cli as c; sys.exit(c.main({argv}) or {{'torch', 'trl'}} & set(sys.modules) or 0)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
