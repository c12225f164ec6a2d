"""Filtered DPO on one process."""

import contextlib
import json
import math
import random
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from datasets import Dataset, load_dataset
from filters import REPLIES, ROWS, SHORT, by_text, callback, reward_of
from test_rewards import alone, classifier
from training import Killed, killed, logged, ours, stock, trained, weights
from transformers import AutoModelForSequenceClassification, ProgressCallback, TrainerCallback

from trl_c2dpo import FilteredDPOCallback
from trl_c2dpo.errors import InputError, RunError
from trl_c2dpo.generation import rollout


def filtered(folder, filter, rows=ROWS, model=None, **settings):
    return ours(model, rows, folder, {"callbacks": [filter]}, **{"num_train_epochs": 3, **settings})


def decisions(folder):
    files = str(folder / "fdpo/decisions/*.parquet")
    return load_dataset("parquet", data_files=files, split="train", download_mode="force_redownload").to_list()


def test_algorithm_1(tmp_path):
    rows = [{**ROWS[0], "chosen": None}, *ROWS[1:12]]
    scores = {1: 0.51, 2: 0.5, 3: 0.0, 4: 9.0}
    trainer = trained(filtered(tmp_path, callback(lambda row, _: scores.get(row, -1.0), margin=0.5), rows))
    found = decisions(tmp_path)
    assert [(d["epoch"], d["row"]) for d in found if not d["kept"]] == [(0, 1), (0, 4)]
    assert Counter(d["epoch"] for d in found) == {0: 11, 1: 9, 2: 9}
    assert all(d["format_version"] == 2 and d["chosen"] == ROWS[d["row"]]["chosen"] for d in found)
    assert all((d["sample_reward"], d["chosen_reward"]) == (scores.get(d["row"], -1), 0) for d in found)
    assert (logged(trainer, "fdpo/kept"), logged(trainer, "fdpo/dropped")) == ([9, 9, 9], [2, 0, 0])
    assert logged(trainer, "fdpo/sample_reward")[0] == pytest.approx((10.01 - 7) / 11)

    # The oracle: stock TRL on what is left, which the filter saves as a data set.
    kept = load_dataset("parquet", data_files=str(tmp_path / "fdpo/kept.parquet"), split="train")
    assert list(kept["prompt"]) == [ROWS[n]["prompt"] for n in (2, 3, *range(5, 12))]
    plain = trained(filtered(None, callback(lambda row, _: scores.get(row, -1.0), margin=0.5), rows, c2_lambda=0))
    torch.testing.assert_close(weights(plain), weights(trained(stock(rows=kept, num_train_epochs=3))))


def test_a_filter_that_drops_nothing_changes_nothing(tmp_path):
    def noisy(row, text):
        return -abs(random.random() + torch.rand(()).item())

    settings = {"disable_dropout": False, "num_train_epochs": 2, "warmup_steps": 3, "logging_steps": 4}
    trainer = filtered(tmp_path, callback(noisy), model=tiny.model(attention_dropout=0.3), **settings)
    expected = trained(ours(tiny.model(attention_dropout=0.3), ROWS, **settings))
    torch.manual_seed(42)
    torch.testing.assert_close(weights(trained(trainer)), weights(expected))
    assert logged(trainer, "rewards/margins") == pytest.approx(logged(expected, "rewards/margins"), abs=1e-6)
    assert trainer.processing_class.padding_side == "right" and trainer.model.training


def test_samples_come_from_the_training_tokens_and_chosen_replies_are_scored_once(tmp_path, monkeypatch):
    prompts, scored, sample = [], [], rollout.sample
    monkeypatch.setattr(rollout, "sample", lambda *args, **kw: prompts.append(args[2]) or sample(*args, **kw))
    user = [{"role": "user", "content": "Same?"}]
    rows = [
        {"prompt": user, **{k: [{"role": "assistant", "content": row[k]}] for k in ("chosen", "rejected")}}
        for row in ROWS
    ]

    def reward(prompts, completions):
        scored.extend(reply[0]["content"] for reply in completions)
        return [0.0] * len(prompts)

    trainer = trained(filtered(tmp_path, FilteredDPOCallback(reward, generation_kwargs=SHORT), rows))
    assert prompts == [list(trainer.train_dataset["prompt_ids"])] * 3
    assert sorted(x for x in scored if x.endswith(".") and x in REPLIES) == sorted(row["chosen"] for row in ROWS)
    found = decisions(tmp_path)
    assert len({d["sample"] for d in found}) > 40 and sum(d["cut_off"] for d in found) > 60


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"warmup_steps": 3},
        {"warmup_steps": 8},
        {"warmup_steps": 0.2},
        {"num_train_epochs": 2.5},
        {"max_steps": 21},
        {"lr_scheduler_type": "cosine"},
    ],
    ids=str,
)
def test_one_schedule_that_ends_at_the_true_last_step(tmp_path, settings):
    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            totals.append(
                next(
                    x for x in trainer.callback_handler.callbacks if isinstance(x, ProgressCallback)
                ).training_bar.total
            )

    totals, trainer = [], filtered(tmp_path, callback(by_text), disable_tqdm=False, **settings)
    trainer.add_callback(Watch)
    metrics, kept, rates = trainer.train().metrics, logged(trainer, "fdpo/kept"), logged(trainer, "learning_rate")
    steps = [math.ceil(count / 4) for count in kept]
    if "num_train_epochs" in settings:
        steps[-1] = math.ceil(steps[-1] / 2)
    assert kept[-1] < kept[0] < 24
    assert len(rates) == totals[-1] == trainer.state.max_steps == settings.get("max_steps", sum(steps))
    assert trainer.lr_scheduler.get_last_lr()[0] == pytest.approx(0, abs=1e-12) and rates[-1] > 0
    top = rates.index(max(rates))
    assert rates[top:] == sorted(set(rates[top:]), reverse=True) and rates[: top + 1] == sorted(rates[: top + 1])
    if settings.get("warmup_steps", 0) >= 1:
        assert rates[: top + 1] == pytest.approx(
            [0.05 * n / settings["warmup_steps"] for n in range(settings["warmup_steps"] + 1)]
        )
    if not {"max_steps", "num_train_epochs"} & set(settings):
        assert trainer.state.epoch == 3
        assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(sum(kept), rel=0.01)


RESUMABLE = {
    "save_strategy": "steps",
    "save_steps": 1,
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "warmup_steps": 2,
}


@pytest.mark.parametrize(
    ("settings", "start_epoch"),
    [({}, 0), ({"max_steps": 12}, 1), ({"precompute_ref_log_probs": True, "num_train_epochs": 2.5}, 0)],
    ids=str,
)
def test_every_checkpoint_resumes_to_the_same_run_in_another_folder(tmp_path, settings, start_epoch):
    def run(folder):
        return filtered(tmp_path / folder, callback(by_text, start_epoch=start_epoch), **RESUMABLE, **settings)

    whole = trained(run("whole"))
    expected, steps = decisions(tmp_path / "whole"), whole.state.global_step
    shutil.rmtree(tmp_path / "whole/fdpo")
    for step in range(1, steps + 1):
        resumed = run(f"from{step}")
        resumed.args.save_strategy = "no"
        resumed.train(str(tmp_path / f"whole/checkpoint-{step}"))
        torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
        assert decisions(tmp_path / f"from{step}") == expected
        assert logged(resumed, "fdpo/kept") == logged(whole, "fdpo/kept")


@pytest.mark.parametrize("failure", [ConnectionError("the scorer is down"), Killed()])
def test_a_pass_that_is_cut_short_drops_nothing_and_resumes(tmp_path, failure):
    def flaky(row, text):
        if trainer.state.global_step and row > 10:
            raise failure
        return by_text(row, text)

    trainer = filtered(tmp_path, callback(flaky), **RESUMABLE)
    with pytest.raises((RunError, Killed)):
        trainer.train()
    assert {d["epoch"] for d in decisions(tmp_path)} == {0}
    resumed = trained(filtered(tmp_path, callback(by_text), **RESUMABLE), resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed), weights(trained(filtered(None, callback(by_text), **RESUMABLE))))


def test_a_resume_with_another_filter_is_refused(tmp_path):
    killed(filtered(tmp_path, callback(by_text), **RESUMABLE), step=3)
    for other in (
        filtered(tmp_path, callback(by_text, margin=1), **RESUMABLE),
        ours(None, ROWS, tmp_path, **RESUMABLE),
    ):
        with pytest.raises(InputError, match="the filter was"):
            other.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("start_epoch", [0, 1])
@pytest.mark.parametrize("left", [0, 1])
def test_training_ends_cleanly_when_too_few_pairs_are_left(tmp_path, caplog, start_epoch, left):
    def run():
        filter = callback(lambda row, _: float(row >= left), start_epoch=start_epoch)
        return filtered(tmp_path, filter, save_strategy="steps", write_report=True)

    trainer = trained(run())
    assert f"the filter left {left} pairs, fewer than one batch of 2" in caplog.text
    assert trainer.state.global_step == trainer.state.max_steps == 6 * start_epoch
    assert (tmp_path / "report.html").exists() and "report failed" not in caplog.text
    if start_epoch:
        resumed = trained(run(), resume_from_checkpoint=True)
        torch.testing.assert_close(weights(resumed), weights(trainer), atol=0, rtol=0)


def test_less_than_a_batch_trains_as_in_stock_trl(tmp_path):
    size = {"per_device_train_batch_size": 8}
    trainer = trained(filtered(tmp_path, callback(lambda *_: -1.0), ROWS[:7], c2_lambda=0, **size))
    assert trainer.state.global_step == 3
    torch.testing.assert_close(weights(trainer), weights(trained(stock(rows=ROWS[:7], num_train_epochs=3, **size))))


UNEVEN = [{"prompt": "0123456789" * n, "chosen": "a", "rejected": "a" * 19} for n in (1, 3, 5, 9, 20)]


def short_reward(seed=0, **options):
    reward = classifier(max_position_embeddings=41, seed=seed), tiny.tokenizer()
    return FilteredDPOCallback(reward, generation_kwargs=SHORT, **options)


def test_a_reward_that_reads_too_little_drops_nothing(tmp_path, caplog):
    trainer = filtered(tmp_path, short_reward(margin=-1e9), UNEVEN, num_train_epochs=1, write_report=True)
    trainer.train()
    found, model = decisions(tmp_path), classifier()
    assert [(d["judged"], d["kept"]) for d in found] == [(True, False)] * 3 + [(False, True)] * 2
    for d in found:
        prompt = d["prompt"][-(40 - max(1, len(d["sample"].encode()))) :]
        assert d["prompt_tokens_cut"] == len(d["prompt"]) - len(prompt)
        for side in ("chosen", "sample"):
            expected = alone(model, tiny.tokenizer()(f"{prompt}{d[side]}<|im_end|>")).item()
            assert d[f"{side}_reward"] == pytest.approx(expected, abs=1e-4)
    assert [logged(trainer, f"fdpo/{name}") for name in ("prompts_cut", "replies_cut", "not_judged")] == [
        [3],
        [0],
        [2],
    ]
    assert "cut the prompt in 3 of 5" in caplog.text
    assert "<td>3</td><td>0</td><td>2</td></tr>" in (tmp_path / "report.html").read_text()


def test_a_resume_with_a_retrained_reward_is_refused(tmp_path):
    killed(filtered(tmp_path, short_reward(margin=99), UNEVEN, **RESUMABLE), step=2)
    with pytest.raises(InputError, match="the filter"):
        filtered(tmp_path, short_reward(1, margin=99), UNEVEN, **RESUMABLE).train(resume_from_checkpoint=True)


def test_a_resume_with_a_changed_function_is_refused_and_with_a_random_one_is_not(tmp_path):
    def run(name, score):
        filter = FilteredDPOCallback(lambda completions, **_: [*map(score, completions)], 99, 1, SHORT)
        return filtered(tmp_path / name, filter, ROWS[:8], **RESUMABLE)

    killed(run("fixed", lambda text: 1.0), step=6)
    before = decisions(tmp_path / "fixed")
    with pytest.raises(InputError, match="scored 1, and now 2"):
        run("fixed", lambda text: 2.0).train(resume_from_checkpoint=True)
    assert decisions(tmp_path / "fixed") == before
    killed(run("random", lambda text: random.random()), step=4)
    trained(run("random", lambda text: random.random()), resume_from_checkpoint=True)
    trained(run("whole", lambda text: random.random()))
    assert decisions(tmp_path / "random") == decisions(tmp_path / "whole")


def test_scores_of_format_1_never_meet_new_ones(tmp_path):
    def run(folder):
        return filtered(tmp_path / folder, short_reward(margin=99), UNEVEN, **RESUMABLE)

    trained(run("whole"))
    killed(run("old"), step=2)
    path = tmp_path / "old/checkpoint-1/fdpo/decisions/epoch-0000.parquet"
    rows = [
        {name: value for name, value in d.items() if name != "judged" and "tokens_cut" not in name}
        | {"format_version": 1, "chosen_reward": d["chosen_reward"] + 5 * bool(d["prompt_tokens_cut"])}
        for d in pq.read_table(path).to_pylist()
    ]
    path.unlink()
    pq.write_table(pa.Table.from_pylist(rows), path)
    record = json.loads((path.parents[2] / "c2dpo.json").read_text())
    record["files"]["fdpo/decisions/epoch-0000.parquet"] = path.stat().st_size
    (path.parents[2] / "c2dpo.json").write_text(json.dumps(record))
    trained(run("old"), resume_from_checkpoint=True)
    found, expected = decisions(tmp_path / "old"), decisions(tmp_path / "whole")
    assert [d["prompt_tokens_cut"] for d in found[:5]] == [None] * 5
    assert found[5:] == [pytest.approx(d, abs=1e-4) for d in expected[5:]]


def test_lists_of_tokens_alone_are_read_as_text(tmp_path):
    encode = tiny.tokenizer().encode
    rows = [
        {"prompt_ids": encode(x["prompt"]), "responses_ids": [encode(x["chosen"]), encode("!")], "scores": [1.0, 0.0]}
        for x in ROWS[:4]
    ]
    filter = FilteredDPOCallback(lambda completions, **_: [0] * len(completions), generation_kwargs=SHORT)
    trained(filtered(tmp_path, filter, rows, loss_type="plackett_luce", num_train_epochs=1))
    assert [(d["prompt"], d["chosen"]) for d in decisions(tmp_path)] == [(x["prompt"], x["chosen"]) for x in ROWS[:4]]


def test_a_reward_model_named_in_the_config(tmp_path, capsys):
    folder = tiny.save(tmp_path / "reward", auto=AutoModelForSequenceClassification, num_labels=1, seed=3)
    held_out = {"eval_dataset": Dataset.from_list(tiny.pairs(4, seed=5))}
    tracking = {
        "eval_gold_reward_model": folder,
        "eval_generation_kwargs": SHORT,
        "eval_strategy": "epoch",
        "eval_on_start": True,
    }
    trainer = ours(
        None, ROWS[:8], tmp_path, held_out, fdpo_reward_model=folder, fdpo_generation_kwargs=SHORT, **tracking
    )
    trainer.train()
    found = decisions(tmp_path)
    assert all(d["kept"] == (d["sample_reward"] <= d["chosen_reward"]) for d in found) and len(found) == 8
    check = json.loads((tmp_path / "fdpo/reward_check.json").read_text())
    assert (check["pairs"], check["held_out"]) == (4, True)
    assert "%" in capsys.readouterr().out
    before, after = logged(trainer, "eval_kl")
    assert before == pytest.approx(0, abs=1e-4) and abs(after) > 1e-4 and len(logged(trainer, "eval_gold_reward")) == 2


def test_a_reward_that_is_worse_than_chance_stops_the_run(tmp_path):
    backwards = FilteredDPOCallback(lambda prompts, completions: [float(text.endswith("!")) for text in completions])
    with pytest.raises(RunError, match="worse than chance"):
        filtered(tmp_path, backwards).train()
    assert not (tmp_path / "fdpo/decisions").exists()


def test_clear_errors(tmp_path):
    with pytest.raises(RunError, match="nan for row 7"):
        filtered(tmp_path, callback(lambda row, _: math.nan if row == 7 else 0)).train()
    with pytest.raises(InputError, match="streaming"):
        filtered(tmp_path, callback(by_text), Dataset.from_list(ROWS).to_iterable_dataset(), max_steps=2)
    with pytest.raises(InputError, match="needs `C2DPOTrainer`"):
        stock(trainer={"callbacks": [callback(by_text)]}).train()
    with pytest.raises(InputError, match="two filters"):
        ours(trainer={"callbacks": [callback(by_text), FilteredDPOCallback(reward_of(by_text))]})
    with pytest.raises(InputError, match="after the last"):
        filtered(tmp_path, callback(by_text, start_epoch=3))
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    own = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)), "callbacks": [callback(by_text)]}
    with pytest.raises(InputError, match="StepLR cannot follow"):
        ours(model, ROWS, trainer=own).train()


@pytest.mark.parametrize(("free", "fits"), [(1e9, False), (1.15e9 + 1000, False), (1.2e9, True)])
def test_a_reward_model_that_will_not_fit_is_refused_before_the_first_step(tmp_path, monkeypatch, free, fits):
    """At the middle figure it fits now, but not beside Adam's states."""
    folder = tiny.save(tmp_path / "reward", auto=AutoModelForSequenceClassification, num_labels=1)
    monkeypatch.setattr("trl_c2dpo.rewards.reward._Classifier.bytes_to_move", 10**9)
    monkeypatch.setattr("trl_c2dpo.trainer.free_memory", lambda device: free)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    settings = {"fdpo_reward_model": folder, "fdpo_generation_kwargs": SHORT, "optim": "adamw_torch", "fdpo_margin": 9}
    trainer = ours(None, ROWS[:4], tmp_path / "out", **settings)
    with contextlib.nullcontext() if fits else pytest.raises(InputError, match="needs about 1.1 GB on each GPU"):
        trainer.train()
    assert trainer.state.global_step == fits
