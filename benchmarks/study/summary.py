"""The tables and the plot of docs/reproduction.md, from the recorded runs."""

from statistics import fmean

from matplotlib.figure import Figure

from trl_c2dpo.estimates import mean_estimate
from trl_c2dpo.report.canvas import GREY, PALETTE, styled

from . import protocol
from .protocol import START, best_point

NAMES = {"learning_rate": "rate", "beta": "beta", "c2_lambda": "lambda", "dpop_lambda": "DPOP weight"}
COLOURS = dict(zip(protocol.OPTIONS, PALETTE, strict=False)) | {START: GREY}


def seeds_of(results, task, method):
    found = {one["seed"]: one for one in results["runs"] if (one["task"], one["method"]) == (task, method)}
    return [found[seed] for seed in protocol.SEEDS]


def scores(runs, pick=best_point, name="score"):
    return [pick(run["points"])["test"][name] for run in runs]


def last(points):
    return points[-1]


def half_width(values):
    estimate = mean_estimate([[value] for value in values])
    return estimate.interval[1] - estimate.mean


def interval(values, form=".2f"):
    return f"{fmean(values):{form}} ± {half_width(values):.2f}"


def difference(first, second):
    return interval([a - b for a, b in zip(first, second, strict=True)], "+.2f")


def described(settings):
    parts = [f"{name} {settings[key]:g}" for key, name in NAMES.items() if settings.get(key)]
    parts += [f"SFT weight {settings['loss_weights'][1]:g}"] if "loss_weights" in settings else []
    return ", ".join(parts).replace("e-0", "e-")


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def arms(task):
    return [START, *protocol.METHODS[task], *protocol.UNTUNED]


def task_table(results, task):
    has_checkpoints, rows = task == "reviews", []
    for method in arms(task):
        runs, control = seeds_of(results, task, method), "DPO, untuned" if method in protocol.UNTUNED else "DPO"
        against = (
            "" if method in (START, control) else difference(scores(runs), scores(seeds_of(results, task, control)))
        )
        row = [method, described(runs[0]["settings"]), interval(scores(runs)), against]
        row += [f"{fmean(scores(runs, name='kl')):.1f}"]
        row += ["" if method == START else f"{fmean(best_point(run['points'])['chosen'] for run in runs):+.1f}"]
        if has_checkpoints:
            row += [f"{fmean(scores(runs, name='distinct')):.0%}"]
            row += (
                ["", ""]
                if method == START
                else [
                    f"{fmean(best_point(run['points'])['step'] for run in runs):.0f}",
                    interval(scores(runs, last)),
                ]
            )
        rows.append(row)
    header = ["Method", "Settings", "Test score", "Against DPO", "KL", "Chosen"]
    return table(header + (["Distinct", "Best step", "Score at the end"] if has_checkpoints else []), rows)


def tuning_table(results):
    """Each cell has the validation scores at the three rates, rising."""
    rows = []
    for method, options in protocol.OPTIONS.items():
        for option in options:
            cells = []
            for task in protocol.METHODS:
                runs = [
                    one
                    for one in results["runs"]
                    if (one["task"], one["method"], one["seed"]) == (task, method, protocol.TUNING_SEED)
                    and option.items() <= one["settings"].items()
                ]
                runs.sort(key=lambda one: one["settings"]["learning_rate"])
                cells.append(", ".join(f"{best_point(one['points'])['validation']:.2f}" for one in runs))
            rows.append([method, described(option), *cells])
    return table(["Method", "Option", "Capitals: 5e-6, 1e-5, 2e-5", "Reviews: 1e-5, 2e-5, 4e-5"], rows)


def tables(results):
    return [task_table(results, "capitals"), task_table(results, "reviews"), tuning_table(results)]


def plot(results, path):
    with styled():
        figure = Figure(figsize=(13, 4), layout="constrained")
        capitals, reviews, curves = figure.subplots(1, 3)
        for axes, task, title in ((capitals, "capitals", "Near-identical pairs"), (reviews, "reviews", "Open-ended")):
            for place, method in enumerate(arms(task)):
                runs, colour = seeds_of(results, task, method), COLOURS[method.removesuffix(", untuned")]
                values = scores(runs)
                axes.errorbar(fmean(values), place, xerr=half_width(values), fmt="o", color=colour, capsize=3, ms=6)
                if task == "reviews" and method != START:
                    axes.plot(
                        fmean(scores(runs, last)), place + 0.25, "o", color=colour, markerfacecolor="white", ms=5
                    )
            axes.set_yticks(range(len(arms(task))), arms(task))
            axes.invert_yaxis()
            note = "; hollow: at the end" if task == "reviews" else ""
            axes.set(title=f"{title} ({task})", xlabel=f"test score, with its 95% interval{note}")
        start = fmean(run["points"][0]["validation"] for run in seeds_of(results, "reviews", START))
        for method in ("DPO", "C2", "fDPO", *protocol.UNTUNED):
            runs = [
                {x["step"]: x["validation"] for x in run["points"]} for run in seeds_of(results, "reviews", method)
            ]
            steps = [step for step in runs[0] if all(step in run for run in runs)]
            style = {"color": COLOURS[method.removesuffix(", untuned")], "ls": "--" if "untuned" in method else "-"}
            curves.plot(
                [0, *steps],
                [start, *(fmean(x[step] for x in runs) for step in steps)],
                marker="o",
                label=method,
                **style,
            )
        curves.set(title="Open-ended, over training", xlabel="step", ylabel="validation score")
        curves.legend(loc="lower center", ncols=2)
        figure.savefig(path, dpi=100)
