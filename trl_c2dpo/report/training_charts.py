"""Charts of what training did, with the runs laid over each other."""

from collections.abc import Callable, Iterator

import numpy as np

from .canvas import GREY, Chart, LineStyle, curve, finish, horizontal_line, legend_entry, new_axes
from .decisions import FilterPass
from .runs import Run, Series

Runs = list[tuple[Run, str]]  # Each with its colour.

DASHED: LineStyle = {"linestyle": (0, (3, 1.6)), "markerfacecolor": "white"}
HELD_OUT: LineStyle = {"linestyle": "", "marker": "D"}
HELD_OUT_HOLLOW: LineStyle = {**HELD_OUT, "markerfacecolor": "white"}


def displacement_charts(runs: Runs) -> Iterator[Chart]:
    def logged(run: Run, series: Callable[[Run, str, str], Series]) -> bool:
        return bool(series(run, "chosen", "") or series(run, "chosen", "eval_"))

    if any(logged(run, Run.log_ratios) for run, _ in runs):
        yield _both_sides(runs, Run.log_ratios, "log-ratio")
    if any(run.log_ratios("chosen") for run, _ in runs):
        yield _sum(runs, Run.log_ratios, "log-ratio", "Their sum")
    # Stock TRL logs only rewards. Our runs log them too, so all can be compared in that unit.
    if any(logged(run, Run.rewards) and not logged(run, Run.log_ratios) for run, _ in runs):
        yield _both_sides(runs, Run.rewards, "reward", " A reward is beta times the log-ratio.")
        yield _sum(runs, Run.rewards, "reward", "The rewards' sum")
    if any(run.pairs or run.held_out for run, _ in runs):
        yield _scatter(runs)


def _both_sides(runs: Runs, series: Callable[[Run, str, str], Series], unit: str, note: str = "") -> Chart:
    axes = new_axes("step", f"mean {unit}")
    horizontal_line(axes, 0)
    for run, colour in runs:
        curve(axes, series(run, "chosen", ""), colour)
        curve(axes, series(run, "rejected", ""), colour, **DASHED)
        curve(axes, series(run, "chosen", "eval_"), colour, **HELD_OUT)
        curve(axes, series(run, "rejected", "eval_"), colour, **HELD_OUT_HOLLOW)
    legend_entry(axes, "chosen")
    legend_entry(axes, "rejected", **DASHED)
    caption = "Below zero, a reply is less likely than under the reference." + note
    if any(series(run, "chosen", "eval_") for run, _ in runs):
        legend_entry(axes, "held out", **HELD_OUT)
        caption += " Hollow marks are rejected replies."
    return finish(axes, f"{unit.capitalize()}s over training", caption)


def _sum(runs: Runs, series: Callable[[Run, str], Series], unit: str, title: str) -> Chart:
    axes = new_axes("step", f"chosen + rejected {unit}")
    horizontal_line(axes, 0)
    for run, colour in runs:
        both = zip(series(run, "chosen"), series(run, "rejected"), strict=False)
        curve(axes, [(step, chosen + rejected) for (step, chosen), (_, rejected) in both], colour)
    return finish(axes, title, "DPO leaves the sum free. The log constraint pulls it towards zero.")


def _scatter(runs: Runs) -> Chart:
    axes = new_axes("rejected log-ratio", "chosen log-ratio")
    horizontal_line(axes, 0)
    axes.axvline(0, color=GREY, linewidth=0.7, zorder=1)
    for run, colour in runs:
        for pairs, marker, fill in ((run.pairs, "o", "none"), (run.held_out or [], "D", colour)):
            rejected, chosen = [pair["rejected"] for pair in pairs], [pair["chosen"] for pair in pairs]
            axes.plot(rejected, chosen, marker, color=colour, alpha=0.55, markerfacecolor=fill)
    legend_entry(axes, "trained on", linestyle="", marker="o", markerfacecolor="none")
    if any(run.held_out for run, _ in runs):
        legend_entry(axes, "held out", **HELD_OUT)
    axes.set_ylim(axes.get_ylim())
    axes.axhspan(axes.get_ylim()[0], 0, color="#fdf1ee", zorder=0)
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.7, linestyle=":")
    caption = "In the shaded part the chosen reply fell. Above the dotted line it did better than the rejected one."
    return finish(axes, "Each pair, under the final model", caption)


def loss_charts(runs: Runs) -> Iterator[Chart]:
    if not any(run.series("c2/base_loss") or run.series("loss") for run, _ in runs):
        return
    axes = new_axes("step", "loss")
    for run, colour in runs:
        curve(axes, run.series("c2/base_loss") or run.series("loss"), colour)
        curve(axes, run.series("c2/penalty"), colour, **DASHED)
    legend_entry(axes, "base loss")
    legend_entry(axes, "penalty", **DASHED)
    yield finish(axes, "Base loss and penalty", "Training minimises their sum. The penalty includes lambda.")
    if any(value for run, _ in runs for _, value in run.series("c2/penalty")):
        axes = new_axes("step", "penalty, % of the loss")
        horizontal_line(axes, 0)
        for run, colour in runs:
            both = zip(run.series("c2/penalty"), run.series("c2/base_loss"), strict=False)
            curve(axes, [(step, 100 * cost / (cost + abs(base) or 1)) for (step, cost), (_, base) in both], colour)
        yield finish(axes, "The penalty's share", "Near zero, the run is close to plain DPO.")
    if any(run.series("rewards/accuracies") for run, _ in runs):
        axes = new_axes("step", "pairs ranked correctly, %")
        horizontal_line(axes, 50)
        for run, colour in runs:
            for prefix, style in (("", LineStyle()), ("eval_", HELD_OUT)):
                shares = run.series(f"{prefix}rewards/accuracies")
                curve(axes, [(step, 100 * share) for step, share in shares], colour, **style)
        if any(run.series("eval_rewards/accuracies") for run, _ in runs):
            legend_entry(axes, "held out", **HELD_OUT)
        yield finish(axes, "Preference accuracy", "Whether the chosen reply rose above the rejected one.")


def filter_charts(passes: list[FilterPass], colour: str) -> Iterator[Chart]:
    epochs = np.array([one.epoch for one in passes])
    kept = [one.kept.sum() for one in passes]
    axes = new_axes("epoch", "pairs")
    axes.bar(epochs, kept, 0.7, color=colour, label="kept")
    axes.bar(epochs, [(~one.kept).sum() for one in passes], 0.7, bottom=kept, color="#c9ced5", label="dropped")
    axes.set_xlim(epochs[0] - 0.8, epochs[-1] + 0.8)
    yield finish(axes, "The funnel", "The pass before each epoch, counted from 0, drops pairs for good.")

    axes = new_axes("epoch", "reward")
    for name, shift, shade in (("chosen", -0.15, colour), ("sample", 0.15, GREY)):
        quantiles = np.array([np.nanpercentile(getattr(x, f"{name}_reward"), [5, 25, 50, 75, 95]) for x in passes]).T
        axes.vlines(epochs + shift, quantiles[0], quantiles[4], color=shade, linewidth=1)
        axes.bar(epochs + shift, quantiles[3] - quantiles[1], 0.24, bottom=quantiles[1], color=shade, label=name)
        axes.plot(epochs + shift, quantiles[2], "o", color=shade, markerfacecolor="white")
    axes.use_sticky_edges = False
    axes.set_xlim(epochs[0] - 0.8, epochs[-1] + 0.8)
    yield finish(axes, "Scores in each pass", "The median, the middle half, and the 5th to the 95th percentile.")

    axes = new_axes("sample's reward minus the chosen reply's", "decisions")
    lead, stayed = (np.concatenate([getattr(one, name) for one in passes]) for name in ("lead", "kept"))
    groups = [lead[stayed & ~np.isnan(lead)], lead[~stayed]]
    axes.hist(groups, 30, stacked=True, histtype="stepfilled", color=[colour, "#c9ced5"], label=["kept", "dropped"])
    yield finish(axes, "How close the decisions were", "All passes together.")
