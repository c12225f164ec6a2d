"""The formulas of the papers for one prompt, written out naively in float64. Replies come best first."""

import torch


def sigmoid(x):
    return 1 / (1 + torch.exp(-torch.as_tensor(x, dtype=torch.float64)))


def penalty(p, q, constraint, norm):
    d = (p - q).sum() if constraint == "log" else torch.log(p.exp().sum() / q.exp().sum())
    return d * d if norm == "l2" else d.abs()


def loss(name, p, q, scores, beta, smoothing=0.0, dpop_lambda=50.0):
    ratios = p - q
    good, bad = ratios[0], ratios[-1]
    m, s = beta * (good - bad), scores[0] - scores[-1]
    if name == "sigmoid":
        return -sigmoid(m).log()
    if name == "cdpo":
        return -(1 - smoothing) * sigmoid(m).log() - smoothing * sigmoid(-m).log()
    if name == "rpo":
        return sigmoid(s) * (sigmoid(s) / sigmoid(m)).log() + sigmoid(-s) * (sigmoid(-s) / sigmoid(-m)).log()
    if name == "distilled_dpo":
        return (m - s) ** 2
    if name == "dpop":
        return -sigmoid(beta * (good - bad - dpop_lambda * max(0, -good))).log()
    if name == "cal_dpo":
        return -sigmoid(good - bad).log() + 0.5 * ((good - 1 / (2 * beta)) ** 2 + (bad + 1 / (2 * beta)) ** 2)
    assert name == "plackett_luce"
    strength = (beta * ratios).exp()
    weaker = [sum(x for x, other in zip(strength, scores, strict=True) if other < score) for score in scores]
    return -sum((own / (own + rest)).log() for own, rest in zip(strength, weaker, strict=True))
