"""Several evaluated runs in one table: each against plain DPO, and whether the best one is clearly the best."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean

from ..estimates import Estimate, mean_estimate, paired_difference
from .degeneration import UNSCORED, Flag, Reply, flags
from .evaluations import Evaluation
from .movement import Movement, movements
from .runs import Run, read_run
from .samples import Samples, evaluated_samples, first_by_prompt, scores_by_prompt

# Evaluations can be compared if they agree in these, and in their prompts.
SHARED = ("baseline", "judge", "judge_url", "judge_template", "gold_reward_identity", "generation_kwargs")
NOT_OF_THE_METHOD = {"seed", "output_dir", "run_name"}


@dataclass
class Entry:
    """A row of the table: a run, or the baseline."""

    name: str
    replies: list[Reply]
    flags: list[Flag]
    kl: float | None = None
    unseen: Movement | None = None
    settings: dict[str, object] = field(default_factory=dict)
    control: "Entry | None" = None  # what its difference is from

    @cached_property
    def scores(self) -> dict[int, float]:
        return scores_by_prompt(self.replies)

    @property
    def score(self) -> Estimate:
        return mean_estimate([[score] for score in self.scores.values()])

    def against(self, other: "Entry | None") -> Estimate:
        return paired_difference(self.scores, other.scores) if other else Estimate()

    @property
    def length(self) -> float:
        return fmean(reply.length or 0 for reply in self.replies)

    @property
    def ended(self) -> float:
        return fmean(reply.ended for reply in self.replies)

    def repeats(self, other: "Entry") -> bool:
        """Whether the two differ in their seed alone, or are the same."""
        changed = {key for key in self.settings | other.settings if self.settings.get(key) != other.settings.get(key)}
        return self is other or ("seed" in changed and changed <= NOT_OF_THE_METHOD)

    @property
    def has_penalty(self) -> bool:
        return self.settings.get("c2_lambda") != 0

    @property
    def extras(self) -> int:
        """What sets it apart from plain DPO, besides the penalty."""
        has_other_loss = self.settings.get("loss_type") not in (None, "sigmoid", ["sigmoid"])
        return has_other_loss + bool(self.settings.get("fdpo_reward_model"))


@dataclass
class Ranking:
    baseline: Entry
    runs: list[Entry]
    measure: str  # "score" or "win rate"

    def __post_init__(self) -> None:
        """Each run is compared with the run without a penalty that is most like it, or else with the baseline."""
        unpenalised = [run for run in self.runs if not run.has_penalty]
        fewest = min((run.extras for run in unpenalised), default=0)
        controls = [run for run in unpenalised if run.extras == fewest]
        self.control_name = "the baseline" if not controls else "lambda 0" if fewest else "plain DPO"
        for run in self.runs:
            if not any(run is control for control in controls):
                run.control = min(controls, key=lambda x: _distance(run, x), default=self.baseline)

    @property
    def prompts(self) -> int:
        return len({reply.row for reply in self.baseline.replies})

    @cached_property
    def best(self) -> Entry | None:
        """The run with the highest score."""
        return max((run for run in self.runs if run.scores), key=lambda run: run.score.mean or 0, default=None)

    @property
    def close_behind(self) -> list[Entry]:
        """The rivals that the best run does not clearly beat at each of its seeds."""
        seeds = [run for run in self.runs if self.best and run.repeats(self.best)]
        return [rival for rival in self.rivals if not all(run.against(rival).is_above_zero for run in seeds)]

    @property
    def rivals(self) -> list[Entry]:
        return [run for run in self.runs if self.best and not run.repeats(self.best)]

    @property
    def is_clear(self) -> bool:
        return bool(self.rivals) and not self.close_behind and not self.is_partly_scored

    @property
    def is_partly_scored(self) -> bool:
        return self.best is not None and any(flag.name == UNSCORED for flag in self.best.flags)

    @property
    def conclusion(self) -> list[str]:
        if not (best := self.best):
            return ["These runs cannot be ranked: log-ratios do not say which is better. Give a reward or a judge."]
        if self.is_clear:
            second = max(self.rivals, key=lambda run: run.score.mean or 0)
            opening = "Highest, but flagged" if best.flags else "Best"
            lines = [f"{opening}: {best.name}. It leads {second.name} by {best.against(second):+.3f}."]
        elif self.is_partly_scored:
            lines = [f"No run is named: {best.name} scores highest, but only on the replies that could be scored."]
        elif self.close_behind:
            rivals = "; ".join(run.name for run in self.close_behind)
            lines = [f"The top runs cannot be told apart: {best.name} scores highest, but not clearly above {rivals}."]
            if len(self.rivals) < len(self.runs) - 1:
                lines[0] = f"{lines[0][:-1]}, at each of its seeds."
        else:
            lines = ["There is only one setting, so there is nothing to rank."]
        gain, baseline = best.against(self.baseline), self.baseline.name
        verb = "is not clearly above" if not gain.is_clear else "beats" if gain.is_above_zero else "is worse than"
        lines.append(f"{'It' if self.rivals else best.name} {verb} the {baseline}: {gain:+.3f}.")
        return lines + [f"Warning: {flag.text}" for flag in best.flags]

    @property
    def examples(self) -> list[list[Reply]]:
        """For a few prompts, each entry's reply. First come the prompts on which the runs disagree, in data order."""
        firsts = [first_by_prompt(entry.replies) for entry in (self.baseline, *self.runs)]
        rows = [[first[row] for first in firsts] for row in firsts[0] if all(row in x for x in firsts)]
        rows.sort(key=lambda row: (len({x.score for x in row[1:]}) < 2, len({x.text for x in row[1:]}) < 2))
        return rows[:3]


def rank(named: Sequence[tuple[str, Evaluation, Samples]], runs: Sequence[Run] = ()) -> Ranking:
    """`named` are evaluations that can be compared. `runs` have been read already."""
    entries, owners = [], []
    for name, evaluation, samples in named:
        run = next(filter(evaluation.is_of, runs), None) or read_run(Path(evaluation.results["model"]))
        unseen = next((one for one in movements(run)[:1] if one.is_unseen and not one.in_rewards), None)
        settings = dict(run.settings)
        if run.rewards("chosen") and not run.log_ratios("chosen"):  # a run of stock TRL
            settings["c2_lambda"] = 0
        if (run.folder / "fdpo").is_dir():
            settings["fdpo_reward_model"] = settings.get("fdpo_reward_model") or "a callback"
        entries.append(Entry(name, samples.after, samples.flags, evaluation.results.get("kl"), unseen, settings))
        owners.append(run)
    _, evaluation, samples = named[0]
    source, kl = evaluation.results.get("baseline"), None
    name = "chosen replies" if not source else "baseline"
    if source and all(run.started_from(source) for run in owners):
        name, kl = "starting model", 0.0 if evaluation.results.get("reference") == source else None
    baseline = Entry(name, samples.before, flags(samples.before), kl)
    return Ranking(baseline, entries, "win rate" if samples.win_rate else "score")


def rankings(evaluations: Sequence[Evaluation], runs: Sequence[Run], names: Mapping[str, str]) -> list[Ranking]:
    """One for each set of models that were evaluated alike. `names` has a short one for each model."""
    groups: dict[str, dict[str, tuple[str, Evaluation, Samples]]] = defaultdict(dict)
    for one in evaluations:
        if (samples := evaluated_samples(one, [])) and samples.after and samples.is_held_out:
            if any(one.is_of(run) and one.is_on_training_data(run) for run in runs):
                continue
            prompts = sorted({(reply.row, reply.prompt) for reply in samples.before})
            model = one.results["model"]
            groups[repr([prompts, *map(one.results.get, SHARED)])][model] = names[model], one, samples
    return [rank(list(group.values()), runs) for group in groups.values()]


def _distance(run: Entry, other: Entry) -> int:
    return sum(run.settings[key] != other.settings[key] for key in run.settings.keys() & other.settings.keys())
