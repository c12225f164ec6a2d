"""What is compared, and how settings are chosen. docs/reproduction.md says what was known when it was fixed."""

TUNING_SEED, SEEDS = 0, (1, 2, 3, 4)

# Every method gets six runs: three rates, and two values of its own option. Beta is 0.1 unless it is that option.
RATES = {"capitals": (5e-6, 1e-5, 2e-5), "reviews": (1e-5, 2e-5, 4e-5)}
BETAS, LAMBDAS = [{"beta": 0.1}, {"beta": 0.5}], [{"c2_lambda": 2e-4}, {"c2_lambda": 2e-3}]
OPTIONS = {
    "DPO": BETAS,
    "C2": LAMBDAS,
    "DPOP": [{"loss_type": ["dpop"], "dpop_lambda": weight} for weight in (5, 50)],
    "DPO + SFT": [{"loss_type": ["sigmoid", "sft"], "loss_weights": [1, weight]} for weight in (0.2, 1)],
    "fDPO": [{"filter": True, **option} for option in BETAS],
    "fDPO + C2": [{"filter": True, **option} for option in LAMBDAS],
}
METHODS = {"capitals": list(OPTIONS)[:4], "reviews": list(OPTIONS)}
# Zephyr's beta and lambda, as in the README's command. At this beta, DPO goes furthest.
UNTUNED = {
    "DPO, untuned": {"learning_rate": 2e-5, "beta": 0.01, "c2_lambda": 0},
    "C2, untuned": {"learning_rate": 2e-5, "beta": 0.01, "c2_lambda": 2e-4},
}
START = "Starting model"


def candidates(task, method):
    return [{"learning_rate": rate, "beta": 0.1, "c2_lambda": 0, **x} for rate in RATES[task] for x in OPTIONS[method]]


def best_point(points):
    """The checkpoint with the highest validation score, or the earliest of equal ones."""
    return max(points, key=lambda point: point.get("validation", 0))


def best_settings(records, task, method):
    tried = [one for one in records if (one["task"], one["method"], one["seed"]) == (task, method, TUNING_SEED)]
    tried.sort(key=lambda one: candidates(task, method).index(one["settings"]))
    return max(tried, key=lambda one: best_point(one["points"])["validation"])["settings"]
