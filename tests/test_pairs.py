import json
import os
import statistics
from collections import Counter

import launch
import pytest
import tiny
import xxhash
from filelock import FileLock
from test_rewards import classifier

from trl_c2dpo import data
from trl_c2dpo.cli import main
from trl_c2dpo.cli.parser import parse_config
from trl_c2dpo.pairs import building, making
from trl_c2dpo.pairs.config import PairsConfig
from trl_c2dpo.rewards import Reward
from trl_c2dpo.rewards.scores import Score
from trl_c2dpo.system.loading_flags import LoadingFlags


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def gold(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gold")
    classifier().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def argv(tmp_path, model_dir, gold):
    source = write(tmp_path / "source.jsonl", tiny.pairs(24))

    def build(*flags, output="pairs.jsonl"):
        models = ["--model_name_or_path", model_dir, "--reward_model", gold, "--max_new_tokens", 6]
        return ["pairs", "--dataset_name", source, *map(str, [*models, "--output", tmp_path / output, *flags])]

    return build


def assert_same(path, other):
    assert read(path) == [pytest.approx(row, abs=1e-4) for row in read(other)]


def test_a_mix_is_half_best_of_16_and_half_better_of_2(tmp_path, argv, gold, monkeypatch):
    scored, compare = {}, Reward.compare

    def spy(self, prompts, completions, **options):
        scores = compare(self, prompts, completions, **options)
        for prompt, reply, score in zip(prompts, completions, scores, strict=True):
            scored.setdefault(prompt, {})[reply] = score.value
        return scores

    monkeypatch.setattr(Reward, "compare", spy)
    assert main(argv()) == 0
    pairs = read(tmp_path / "pairs.jsonl")
    assert Counter(pair["quality"] for pair in pairs) == {"low": 12, "high": 12}
    assert [pair["prompt"] for pair in pairs] == [row["prompt"] for row in tiny.pairs(24)]
    places = []
    for pair in pairs:
        own = scored[pair["prompt"]]
        ranked = sorted(own, key=own.get, reverse=True)
        assert len(own) == 2 if pair["quality"] == "low" else 14 <= len(own) <= 16
        assert pair["chosen"] == ranked[0] and pair["score_chosen"] > pair["score_rejected"] == own[pair["rejected"]]
        places += [ranked.index(pair["rejected"])] * (pair["quality"] == "high")
    assert 4 < statistics.mean(places) < 12
    assert len(data.standardize(data.load(str(tmp_path / "pairs.jsonl")))) == 24
    assert not (tmp_path / "pairs.jsonl.unfinished").exists()


def test_sampled_pairs_mix_into_an_existing_set(tmp_path, argv):
    assert main(argv("--quality", "low", "--sampled_share", 0.25)) == 0
    pairs = read(tmp_path / "pairs.jsonl")
    assert Counter(pair["quality"] for pair in pairs) == {"low": 6, "given": 18}
    for pair, row in zip(pairs, tiny.pairs(24), strict=True):
        assert (row.items() <= pair.items()) == (pair["quality"] == "given")


def test_conversations_get_assistant_replies(tmp_path, argv):
    source = write(tmp_path / "chat.jsonl", [{"instruction": "Say", "input": str(i)} for i in range(3)])
    assert main(argv("--dataset_name", source, "--max_prompts", 2)) == 0
    roles = [[pair[name][0]["role"] for name in ("prompt", "chosen")] for pair in read(tmp_path / "pairs.jsonl")]
    assert roles == [["user", "assistant"]] * 2


def test_the_model_sees_a_rows_template_options(tmp_path, argv):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ mood }}" + tiny.CHAT_TEMPLATE
    tiny.model(initializer_range=0.3).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    pairs = []
    for mood in ("calm and kind", "cross"):
        row = {"prompt": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"mood": mood}}
        flags = ["--dataset_name", write(tmp_path / "chat.jsonl", [row]), "--model_name_or_path", tmp_path / "model"]
        assert main(argv(*flags, "--overwrite")) == 0
        pairs += read(tmp_path / "pairs.jsonl")
        assert row.items() <= pairs[-1].items()
    assert pairs[0]["chosen"] != pairs[1]["chosen"]


def test_scored_lists_become_pairs(tmp_path):
    rows = [{"prompt": f"{i}:", "responses": list("abcd"), "scores": [2, 7, 7, 1]} for i in range(40)]
    source = write(tmp_path / "lists.jsonl", [*rows, {"prompt": "tied", "responses": ["a", "b"], "scores": [3, 3]}])
    assert main(["pairs", "--dataset_name", source, "--output", str(tmp_path / "pairs.jsonl")]) == 0
    pairs = read(tmp_path / "pairs.jsonl")
    found = {(p["chosen"], p["score_chosen"], p["rejected"], p["score_rejected"]) for p in pairs}
    assert len(pairs) == 40 and found == {(top, 7, *low) for top in "bc" for low in [("a", 2), ("d", 1)]}


def test_a_cue_ends_each_prompt_once(tmp_path):
    rows = [{"prompt": prompt, "responses": [" a", " b"], "scores": [2, 1]} for prompt in ("One", "Two\nTL;DR:")]
    flags = ["--dataset_name", write(tmp_path / "lists.jsonl", rows), "--output", str(tmp_path / "pairs.jsonl")]
    assert main(["pairs", *flags, "--prompt_suffix", "\nTL;DR:"]) == 0
    assert [pair["prompt"] for pair in read(tmp_path / "pairs.jsonl")] == ["One\nTL;DR:", "Two\nTL;DR:"]


def test_a_stopped_run_goes_on_to_the_same_pairs(tmp_path, argv, monkeypatch, capsys, gold):
    assert main(argv(output="whole.jsonl")) == 0
    monkeypatch.setattr(building, "CPU_SAMPLES_PER_SAVE", 40)
    done, make = [], making.PairMaker.make

    def make_until_stopped(self, requests):
        done.append(len(requests))
        if len(done) == 3:
            raise KeyboardInterrupt
        return make(self, requests)

    monkeypatch.setattr(making.PairMaker, "make", make_until_stopped)
    with pytest.raises(KeyboardInterrupt):
        main(argv())
    assert not (tmp_path / "pairs.jsonl").exists()

    assert main(argv("--seed", 1)) == 1 and "differed in: seed" in capsys.readouterr().err
    classifier(seed=9).save_pretrained(gold)
    assert main(argv()) == 1 and "differed in: reward_model" in capsys.readouterr().err
    classifier().save_pretrained(gold)

    assert main(argv()) == 0
    assert sum(done) - done[2] == 24
    assert_same(tmp_path / "pairs.jsonl", tmp_path / "whole.jsonl")


def test_two_ranks_make_the_same_pairs(tmp_path, argv):
    assert main(argv("--max_prompts", 5, output="one.jsonl")) == 0
    output = launch.run("-m", "trl_c2dpo.cli", *argv("--max_prompts", 5))
    assert output.count("Wrote 5 pairs") == 1
    assert_same(tmp_path / "pairs.jsonl", tmp_path / "one.jsonl")


def test_nothing_is_overwritten_unasked(tmp_path, argv, capsys):
    (tmp_path / "pairs.jsonl").write_text("precious")
    assert main(argv()) == 1 and "--overwrite" in capsys.readouterr().err
    assert main(argv("--overwrite", output="source.jsonl")) == 1 and "its own source" in capsys.readouterr().err
    with FileLock(tmp_path / ".pairs.jsonl.lock"):
        assert main(argv("--overwrite")) == 1 and "Another run" in capsys.readouterr().err
    assert (tmp_path / "pairs.jsonl").read_text() == "precious"
    assert main(argv("--overwrite", "--max_prompts", 2)) == 0 and len(read(tmp_path / "pairs.jsonl")) == 2


def test_a_reward_that_tells_nothing_apart_is_an_error(tmp_path, argv, monkeypatch, capsys):
    monkeypatch.setattr(Reward, "compare", lambda self, prompts, *_, **__: [Score(1.0)] * len(prompts))
    assert main(argv()) == 1 and "No prompt gave a pair" in capsys.readouterr().err
    assert not (tmp_path / "pairs.jsonl").exists()


def test_flags_override_a_config(tmp_path, argv, capsys):
    config = tmp_path / "pairs.yaml"
    config.write_text("quality: high\nbest_of: 3\nmax_prompts: 9\ntop_p: 9e-1\noverwrite: false\n")
    assert main(argv("--config", config, "--max_prompts", 3)) == 0
    assert [pair["quality"] for pair in read(tmp_path / "pairs.jsonl")] == ["high"] * 3
    config.write_text("qualty: high\n")
    assert main(argv("--config", config)) == 1 and "Did you mean `quality`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reward_model", ""], "needs both"),
        (["--best_of", 1], "at least 2"),
        (["--sampled_share", 50], "at most 1"),
        (["--temperature", 0], "Greedy"),
        (["--quality", "best"], "low, high or mix"),
        (["--top_p", 2], "top_p"),
        (["--output", "pairs.csv"], ".jsonl"),
    ],
)
def test_bad_options(argv, flags, message, capsys):
    assert main(argv(*flags)) == 1 and message in capsys.readouterr().err


def test_the_seed_draws_the_pair_of_a_list(tmp_path):
    rows = [{"prompt": f"{i}:", "responses": list("abcd"), "scores": [4, 3, 2, 1]} for i in range(20)]
    flags = ["--dataset_name", write(tmp_path / "lists.jsonl", rows), "--output", str(tmp_path / "pairs.jsonl")]
    drawn = []
    for seed in "121":
        assert main(["pairs", *flags, "--overwrite", "--seed", seed]) == 0
        drawn.append(read(tmp_path / "pairs.jsonl"))
    assert drawn[0] == drawn[2] != drawn[1]


def test_unfinished_work_of_format_1_goes_on(tmp_path, argv, model_dir, gold, capsys):
    options = vars(parse_config("pairs", argv()[1:], PairsConfig))
    not_recorded = ("output", "overwrite", *vars(LoadingFlags()))
    settings = {name: value for name, value in options.items() if name not in not_recorded}
    rows = [{"prompt": x["prompt"], "chosen": x["chosen"], "source_row": i} for i, x in enumerate(tiny.pairs(24))]
    settings["the data"] = xxhash.xxh3_128_hexdigest(json.dumps(rows).encode())
    for name, folder in (("model_name_or_path", model_dir), ("reward_model", gold)):
        stat = os.stat(f"{folder}/model.safetensors")
        settings[f"the weights of {name}"] = [[stat.st_size, int(stat.st_mtime)]]
    pair = {**tiny.pairs(1)[0], "score_chosen": 1, "score_rejected": 0, "chosen_cut_off": False, "quality": "low"}
    (tmp_path / "pairs.jsonl.unfinished").mkdir()
    write(
        tmp_path / "pairs.jsonl.unfinished/0.json", [{"format_version": 1, "settings": settings, "pairs": [[0, pair]]}]
    )
    assert main(argv("--best_of", 3)) == 1 and "differed in: best_of." in capsys.readouterr().err
    assert main(argv()) == 0
    pairs = read(tmp_path / "pairs.jsonl")
    assert len(pairs) == 24 and pair.items() <= pairs[0].items() and [x["judged"] for x in pairs[:2]] == [None, True]


def test_what_the_reward_could_not_read_is_counted(tmp_path, argv, capsys):
    classifier(max_position_embeddings=41).save_pretrained(tmp_path / "short")
    tiny.tokenizer().save_pretrained(tmp_path / "short")
    source = write(tmp_path / "long.jsonl", [{"prompt": "p" * length} for length in (4, 42, 90)])
    assert main(argv("--dataset_name", source, "--reward_model", tmp_path / "short")) == 0
    assert [pair["judged"] for pair in read(tmp_path / "pairs.jsonl")] == [True, True, False]
    assert "prompt in 2 of 3" in capsys.readouterr().out
