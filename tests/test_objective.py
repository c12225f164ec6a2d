"""The whole loss of a batch, and its gradient, against float64 maths on one sequence at a time."""

import copy
import itertools
import math
import random

import oracle
import pytest
import tiny
import torch
from datasets import Dataset
from training import assert_same_run, logged, ours, reply_log_prob, stock, trained, weights

from trl_c2dpo import FilteredDPOCallback
from trl_c2dpo.errors import InputError

SCORED = [{**row, "score_chosen": 1.5 + n / 7, "score_rejected": 1.0} for n, row in enumerate(tiny.pairs(6))]


def lists(count=6):
    rng, replies = random.Random(0), [row["chosen"] + str(n) for n, row in enumerate(tiny.pairs(40, seed=1))]
    return [
        {"prompt": row["prompt"], "responses": rng.sample(replies, size), "scores": [1, 3, 3, 2, 1][:size]}
        for row, size in zip(tiny.pairs(count), itertools.cycle([2, 5, 3, 4]), strict=False)
    ]


def assert_step_matches_oracle(rows, names, loss_weights=None, constraint="log", norm="l2", **settings):
    """One SGD step on all rows, from a policy that is not the reference, so that every term has a gradient."""
    policy, reference = tiny.model(seed=0), tiny.model(seed=1)
    exact, exact_reference = copy.deepcopy(policy).double(), copy.deepcopy(reference).double()
    trainer = ours(
        policy,
        rows,
        trainer={"ref_model": reference},
        loss_type=names,
        loss_weights=loss_weights,
        c2_lambda=0.3,
        c2_constraint=constraint,
        c2_norm=norm,
        per_device_train_batch_size=3,
        max_grad_norm=0,
        learning_rate=1.0,
        **settings,
    )
    base = penalty = 0
    for row in trainer.train_dataset:
        replies = row.get("responses_ids") or [row["chosen_ids"], row["rejected_ids"]]
        scores = row.get("scores") or [row.get("score_chosen", 0), row.get("score_rejected", 0)]
        p, q = (
            torch.stack([reply_log_prob(m, row["prompt_ids"], x) for x in replies]) for m in (exact, exact_reference)
        )
        for name, weight in zip(names, loss_weights or [1], strict=True):
            base += (
                weight * oracle.loss(name, p, q.detach(), scores, 0.1, settings.get("label_smoothing", 0)) / len(rows)
            )
        penalty += 0.3 * oracle.penalty(p, q.detach(), constraint, norm) / len(rows)
    (base + penalty).backward()

    before = weights(trainer)
    trainer.train()
    got = [logged(trainer, key)[0] for key in ("loss", "c2/base_loss", "c2/penalty")]
    assert got == pytest.approx([(base + penalty).item(), base.item(), penalty.item()], rel=1e-3)
    for name, parameter in exact.named_parameters():
        step = (before[name] - weights(trainer)[name]).double()
        torch.testing.assert_close(step, parameter.grad, atol=1e-3 * parameter.grad.abs().max().item() + 1e-6, rtol=0)


@pytest.mark.parametrize("pack_pairs", [True, False])
@pytest.mark.parametrize(("constraint", "norm"), itertools.product(["log", "identity"], ["l2", "l1"]))
def test_the_four_penalties(constraint, norm, pack_pairs):
    assert_step_matches_oracle(tiny.pairs(6), ["sigmoid"], None, constraint, norm, pack_pairs=pack_pairs)


@pytest.mark.parametrize("name", ["cdpo", "rpo", "distilled_dpo", "dpop", "cal_dpo"])
def test_our_losses_mix_with_trls(name):
    smoothing = 0.2 if name == "cdpo" else 0
    assert_step_matches_oracle(SCORED, [name, "sigmoid"], [0.7, 0.4], label_smoothing=smoothing, pack_pairs=True)


@pytest.mark.parametrize("pack_pairs", [True, False])
@pytest.mark.parametrize("constraint", ["log", "identity"])
def test_lists_of_unequal_length_with_ties(constraint, pack_pairs):
    assert_step_matches_oracle(lists(), ["plackett_luce", "sigmoid"], [1, 0.5], constraint, pack_pairs=pack_pairs)


@pytest.mark.parametrize("settings", [{}, {"ld_alpha": 0.3}, {"precompute_ref_log_probs": True}, {"max_length": 24}])
def test_a_list_of_two_is_dpo(settings):
    rows = [{"prompt": row["prompt"], "responses": [row["chosen"], row["rejected"]]} for row in tiny.pairs(11)]
    as_lists = trained(ours(rows=rows, loss_type="plackett_luce", c2_lambda=0.01, **settings))
    assert_same_run(as_lists, trained(ours(c2_lambda=0.01, **settings)), skip=())


@pytest.mark.parametrize("settings", [{}, {"use_weighting": True}, {"f_divergence_type": "js_divergence"}])
@pytest.mark.parametrize("name", ["sigmoid", "cdpo"])
def test_smoothed_sigmoid_is_cdpo(name, settings):
    mix = stock(loss_type=["sigmoid", "robust"], loss_weights=[1.6, -0.6], label_smoothing=0.2, **settings)
    assert_same_run(trained(ours(loss_type=name, label_smoothing=0.2, c2_lambda=0, **settings)), trained(mix))


@pytest.mark.parametrize("settings", [{"ld_alpha": 0.3}, {"use_weighting": True}, {"f_divergence_type": "forward_kl"}])
def test_the_penalty_is_on_trls_own_log_ratios(settings):
    held_out = {"ref_model": tiny.model(seed=1), "eval_dataset": Dataset.from_list(tiny.pairs(1))}
    expected = stock(trainer=held_out, **settings).evaluate()
    got = ours(trainer={**held_out, "ref_model": tiny.model(seed=1)}, c2_lambda=0.5, **settings).evaluate()
    chosen, rejected = expected["eval_rewards/chosen"] / 0.1, expected["eval_rewards/rejected"] / 0.1
    assert got["eval_loss"] == pytest.approx(expected["eval_loss"] + 0.5 * (chosen + rejected) ** 2, abs=1e-4)
    keys = "c2/violation", "displacement/chosen", "displacement/rejected", "displacement/chosen_fell"
    assert [got[f"eval_{key}"] for key in keys] == pytest.approx(
        [chosen + rejected, chosen, rejected, float(chosen < 0)], abs=1e-4
    )


def test_first_step_has_loss_ln_2_and_no_penalty():
    first = trained(ours(max_steps=1)).state.log_history[0]
    assert (first["loss"], first["c2/penalty"], first["displacement/chosen_fell"]) == pytest.approx(
        (math.log(2), 0, 0)
    )


@pytest.mark.parametrize("score", [None, math.nan])
def test_a_missing_score_names_its_row(score):
    with pytest.raises(InputError, match=r"[Rr]ow 4"):
        ours(rows=[*SCORED[:4], {**SCORED[4], "score_rejected": score}], loss_type="rpo")


@pytest.mark.parametrize("name", ["rpo", "plackett_luce"])
def test_scores_and_lists_go_through_the_filter(name, tmp_path):
    rows = SCORED if name == "rpo" else lists()

    def reward(prompts, completions):
        data = {reply for row in rows for reply in row.get("responses") or (row["chosen"], row["rejected"])}
        return [
            0 if reply in data else 1 if prompt[0] in "01" else -1
            for prompt, reply in zip(prompts, completions, strict=True)
        ]

    callback = FilteredDPOCallback(reward, generation_kwargs={"max_new_tokens": 3})
    filtered = trained(ours(None, rows, tmp_path, {"callbacks": [callback]}, loss_type=name, write_report=True))
    torch.testing.assert_close(weights(filtered), weights(trained(ours(rows=rows[2:], loss_type=name))))
