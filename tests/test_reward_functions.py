"""Rewards given as `module:function`, in every command that takes a reward."""

import json
import sys

import pandas as pd
import pytest
import tiny

from trl_c2dpo.cli import main
from trl_c2dpo.errors import InputError
from trl_c2dpo.rewards import Reward, contains_answer

CHECKS = """
import zlib

def value(text, answer):
    return zlib.crc32(f"{text}{answer}".encode()) % 100

def is_right(completions, answer, **kwargs):
    both = zip(completions, answer)
    return [None if key == "unknown" else 50 * text.endswith(".") + value(text, key) for text, key in both]

def count(completion_ids):
    return list(map(len, completion_ids))

def nothing(completions):
    return [None] * len(completions)

def needs(completions, answers):
    raise AssertionError

constant = 3
"""
ROWS = [row | {"answer": "unknown" if i == 1 else f"key {i}"} for i, row in enumerate(tiny.pairs(12))]
SHORT = '{"max_new_tokens": 4}'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    (tmp_path / "checks.py").write_text(CHECKS)
    (tmp_path / "data").mkdir()
    write(tmp_path / "data/train.jsonl", ROWS)
    write(tmp_path / "data/test.jsonl", [row | {"prompt": "New " + row["prompt"]} for row in ROWS[:6]])
    write(tmp_path / "sums.jsonl", [{"prompt": row["prompt"], "answer": row["answer"], "level": 3} for row in ROWS])
    yield tmp_path
    sys.modules.pop("checks", None)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def expected(text, answer):
    return sys.modules["checks"].is_right([text], [answer])[0]


def command(name, model_dir, reward):
    flags = {
        "train": f"--model_name_or_path {model_dir} --dataset_name data --output_dir out --fdpo_reward_model {reward}",
        "evaluate": f"--model {model_dir} --baseline {model_dir} --dataset_name sums.jsonl --output_dir out "
        f"--max_new_tokens 4 --gold_reward_model {reward}",
        "pairs": f"--model_name_or_path {model_dir} --dataset_name sums.jsonl --output out.jsonl --max_new_tokens 4 "
        f"--quality low --reward_model {reward}",
    }
    return [name, *flags[name].split(), *(["--fdpo_generation_kwargs", SHORT] if name == "train" else [])]


def test_the_filter_and_tracking_take_a_function_from_yaml(folder, model_dir):
    (folder / "run.yaml").write_text(
        f"model_name_or_path: {model_dir}\ndataset_name: data\noutput_dir: out\nnum_train_epochs: 1\n"
        f"fdpo_reward_model: checks:is_right\nfdpo_generation_kwargs: {SHORT}\nper_device_train_batch_size: 2\n"
        f"eval_gold_reward_model: checks:is_right\neval_generation_kwargs: {SHORT}\neval_strategy: epoch\n"
    )
    assert main(["train", "--config", "run.yaml"]) == 0
    for one in pd.read_parquet("out/fdpo/decisions").itertuples():
        sample, chosen = (expected(text, ROWS[one.row]["answer"]) for text in (one.sample, one.chosen))
        assert (one.judged, one.kept) == (sample is not None, sample is None or sample <= chosen)
    (path,) = (folder / "out/tracked_samples").iterdir()
    samples = json.loads(path.read_text())["samples"]
    assert [one["score"] for one in samples] == [expected(x["text"], ROWS[x["row"]]["answer"]) for x in samples]
    assert "filter&#39;s own reward" in (folder / "out/report.html").read_text()


def test_evaluate_passes_an_answer_that_was_read_as_the_reply_and_caches_no_score(folder, model_dir):
    for edit in ("% 100", "% 7"):
        (folder / "checks.py").write_text(CHECKS.replace("% 100", edit))
        sys.modules.pop("checks", None)
        assert main(command("evaluate", model_dir, "checks:is_right")) == 0
        samples = read(folder / "out/samples.jsonl")
        assert [x["gold_score"] for x in samples] == [expected(x["reply"], ROWS[x["row"]]["answer"]) for x in samples]
    assert json.loads((folder / "out/results.json").read_text())["unparsed"] == 1


def test_pairs_keep_the_columns_that_a_checker_needs_again(folder, model_dir):
    assert main(command("pairs", model_dir, "checks:is_right")) == 0
    pairs = read(folder / "out.jsonl")
    assert len(pairs) > 8 and 1 not in [pair["prompt_row"] for pair in pairs]
    for pair in pairs:
        assert (pair["answer"], pair["level"]) == (ROWS[pair["prompt_row"]]["answer"], 3)
        assert pair["score_chosen"] == expected(pair["chosen"], pair["answer"])


def test_a_function_that_names_completion_ids_gets_the_policys_tokens(folder, model_dir):
    assert main([*command("evaluate", model_dir, "checks.py:count"), "--dataset_name", "data"]) == 0
    samples = read(folder / "out/samples.jsonl")
    assert [one["gold_score"] for one in samples] == [len(one["reply"].encode()) for one in samples]


@pytest.mark.parametrize("name", ["train", "evaluate", "pairs"])
@pytest.mark.parametrize(
    ("reward", "words"), [("checks:needs", "takes `answers`, which is no column"), ("checks:nothing", "None")]
)
def test_a_function_that_cannot_work_is_an_error(model_dir, capsys, name, reward, words):
    assert main(command(name, model_dir, reward)) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("checks:is_rihgt", "Did you mean `is_right`"),
        ("cheks:is_right", "No module named 'cheks'"),
        ("checks:constant", "must be a function"),
        ("broken:f", "ZeroDivisionError"),
    ],
)
def test_a_name_that_does_not_import_says_why(folder, name, words):
    (folder / "broken.py").write_text("1 / 0")
    with pytest.raises(InputError, match=words):
        Reward(name)


def test_one_of_trls_own_functions():
    replies = [[{"role": "assistant", "content": text}] for text in ("<think>a</think>b", "b")]
    assert Reward("trl.rewards:think_format_reward").score(["?"] * 2, replies) == [1, 0]


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        ("It is PARIS.", "Paris", 1),
        ("Tunisia", "Tunis", 0),
        ("2 + 3 = 5.", 5, 1),
        *((text, 5, 0) for text in ("15", "0.5", "5.2", "5,000", "-5")),
        ("so -5", "-5", 1),
        ([{"role": "assistant", "content": "<think>Paris?</think>Lyon"}], "Paris", 0),
        ("anything", None, None),
    ],
)
def test_contains_answer(reply, answer, score):
    assert contains_answer([reply], [answer]) == [score]


def test_files_of_one_name_in_two_folders_are_two_rewards(folder):
    for value, name in enumerate("pq"):
        (folder / name).mkdir()
        (folder / name / "reward.py").write_text(f"def score(completions):\n    return [{value}] * len(completions)")
    first, second = Reward("p/reward.py:score"), Reward("q/reward.py:score")
    assert (first.score(["a"], ["b"]), second.score(["a"], ["b"])) == ([0], [1])
    assert first.identity() != second.identity()
