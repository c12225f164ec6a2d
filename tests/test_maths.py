"""The penalty and the losses as functions of log-probabilities."""

import itertools
import math

import oracle
import pytest
import torch
from torch.nn.functional import logsigmoid

from trl_c2dpo.constraints import CONSTRAINTS, NORMS
from trl_c2dpo.losses import LOSSES, Comparison

VARIANTS = list(itertools.product(CONSTRAINTS, NORMS))
SEEDS = range(5)


def draw(seed, replies=2, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    q = -60 * torch.rand(8, replies, generator=generator, dtype=dtype)
    p = q + torch.randn(8, replies, generator=generator, dtype=dtype)
    scores = (4 * torch.rand(8, replies, generator=generator, dtype=dtype)).sort(descending=True).values
    return p.requires_grad_(), q, scores


def everyone(p):
    return torch.ones_like(p, dtype=torch.bool)


def loss(name, p, q, scores, beta=0.1, smoothing=0.2, present=None):
    return LOSSES[name](Comparison(p - q, everyone(p) if present is None else present, scores, beta, smoothing, 50.0))


def penalty(p, q, constraint, norm):
    return NORMS[norm](CONSTRAINTS[constraint](p, q, everyone(p)))


def assert_matches_oracle(got, p, per_prompt):
    exact = p.detach().double().requires_grad_()
    expected = torch.stack([per_prompt(n, exact[n]) for n in range(len(p))])
    torch.testing.assert_close(got.double(), expected, atol=1e-4, rtol=1e-4)
    (gradient,), (exact_gradient,) = torch.autograd.grad(got.sum(), p), torch.autograd.grad(expected.sum(), exact)
    torch.testing.assert_close(gradient.double(), exact_gradient, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("replies", [2, 5])
@pytest.mark.parametrize(("constraint", "norm"), VARIANTS)
def test_penalty_and_gradient(constraint, norm, replies):
    for seed in SEEDS:
        p, q, _ = draw(seed, replies)
        got = penalty(p, q, constraint, norm)
        assert_matches_oracle(got, p, lambda n, x, q=q: oracle.penalty(x, q[n].double(), constraint, norm))


@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient(name):
    for seed in SEEDS:
        p, q, scores = draw(seed, 5 if name == "plackett_luce" else 2)
        assert_matches_oracle(
            loss(name, p, q, scores),
            p,
            lambda n, x, q=q, s=scores: oracle.loss(name, x, q[n].double(), s[n].double(), 0.1, 0.2),
        )


@pytest.mark.parametrize("shift", [(-1e4, -1e4), (-1e4, 0), (0, -1e4)])
def test_finite_at_minus_ten_thousand(shift):
    p, q, scores = draw(0)
    for moved, fixed in ((p + torch.tensor(shift), q), (p, q + torch.tensor(shift)), (p - 1e4, q - 1e4)):
        values = [loss(name, moved, fixed, 100 * scores, smoothing=e) for name in LOSSES for e in (0.0, 0.2)]
        total = torch.stack(values + [penalty(moved, fixed, *variant) for variant in VARIANTS])
        assert total.isfinite().all()
        assert torch.autograd.grad(total.sum(), p)[0].isfinite().all()


@pytest.mark.parametrize("seed", SEEDS)
def test_identities(seed):
    p, q, scores = draw(seed, dtype=torch.float64)
    m, e = 0.1 * ((p - q)[:, 0] - (p - q)[:, 1]), 0.2
    dpo = -logsigmoid(m)
    robust = (-(1 - e) * logsigmoid(m) + e * logsigmoid(-m)) / (1 - 2 * e)
    torch.testing.assert_close(loss("cdpo", p, q, scores), 2 * (1 - e) * dpo - (1 - 2 * e) * robust)
    torch.testing.assert_close(loss("cdpo", p, q, scores, smoothing=0.0), dpo)
    torch.testing.assert_close(loss("plackett_luce", p, q, scores), dpo)
    torch.testing.assert_close(loss("dpop", p + 10, q, scores), dpo)
    for name in ("rpo", "distilled_dpo"):  # zero when the implicit rewards are the scores
        assert loss(name, q + scores / 0.1, q, scores).abs().max() < 1e-12
    for name in ("cdpo", "rpo", "distilled_dpo", "plackett_luce"):  # Section 4: blind to a common fall
        torch.testing.assert_close(loss(name, p - 7, q, scores), loss(name, p, q, scores))
    assert loss("cdpo", q, q, scores).tolist() == pytest.approx([math.log(2)] * 8)
    assert all(penalty(q, q, *variant).eq(0).all() and penalty(q - 7, q, *variant).gt(0).all() for variant in VARIANTS)


def test_tied_replies_are_not_ordered():
    p, q, _ = draw(0, 4)
    scores, swap = torch.tensor([3.0, 2, 2, 1]).expand(8, 4), [0, 2, 1, 3]
    torch.testing.assert_close(
        loss("plackett_luce", p, q, scores), loss("plackett_luce", p[:, swap], q[:, swap], scores)
    )
    assert loss("plackett_luce", p, q, torch.ones(8, 4)).eq(0).all()


def test_absent_replies_count_for_nothing():
    p, q, scores = draw(0, 5)
    present = (torch.arange(5) < 3).expand(8, 5)
    short = loss("plackett_luce", p[:, :3], q[:, :3], scores[:, :3])
    torch.testing.assert_close(loss("plackett_luce", p, q, scores, present=present), short)
    for violation in CONSTRAINTS.values():
        torch.testing.assert_close(violation(p, q, present), violation(p[:, :3], q[:, :3], present[:, :3]))


@pytest.mark.parametrize(("constraint", "norm"), VARIANTS)
def test_proposition_5_1_on_a_tabular_policy(constraint, norm):
    """With soft labels and the constraint met, the chosen reply gains and the rejected loses. DPO alone need not."""
    q = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64).log()

    def optimum(weight):
        logits = (q - torch.tensor([2.0, 2, 0, 0])).requires_grad_()  # both rated replies start displaced
        optimizer = torch.optim.Adam([logits], 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        for _ in range(500):
            p = logits.log_softmax(0)[None, :2]
            optimizer.zero_grad()
            (loss("cdpo", p, q[None, :2], p, 1.0) + weight * penalty(p, q[None, :2], constraint, norm)).backward()
            optimizer.step()
            schedule.step()
        return (logits.log_softmax(0) - q)[:2].tolist()

    chosen, rejected = optimum(0.3)
    assert chosen > 0 > rejected
    assert chosen - rejected == pytest.approx(math.log(0.8 / 0.2), abs=0.05)
    assert max(optimum(0.0)) < 0
