"""A model's samples beside earlier ones, from an evaluation, from tracking during training, or from the filter."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean

from ..estimates import Estimate, by_prompt, paired_difference, rate_estimate
from ..runs.checkpoints import run_of
from ..system.files import Json, read_json, require_version, write_json
from .degeneration import Flag, Reply, flags
from .evaluations import RESULTS_VERSION, Evaluation
from .runs import Run, optional, read_run

TRACKED_VERSION = 1
EXAMPLES = 3
OWN_PROXY = Flag(
    "own proxy",
    "The judge is the filter's own reward, which this model was trained to please. Judge it with another one.",
)


@dataclass
class Samples:
    source: str  # where they are from, as a heading
    before_name: str
    after_name: str
    before: list[Reply]
    after: list[Reply]
    other_flags: list[Flag] = field(default_factory=list)
    win_rate: Estimate | None = None  # if a language model judged; the scores of `after` are then its verdicts
    is_held_out: bool = True

    @cached_property
    def flags(self) -> list[Flag]:
        return flags(self.after, self.before) + self.other_flags

    @property
    def gain(self) -> Estimate:
        """Above zero, `after` is better."""
        if (rate := self.win_rate) and rate.mean is not None:
            return Estimate(rate.mean - 0.5, rate.standard_error, rate.interval and [x - 0.5 for x in rate.interval])
        return paired_difference(scores_by_prompt(self.after), scores_by_prompt(self.before))

    @property
    def examples(self) -> list[tuple[Reply, Reply]]:
        """Before and after, for the first prompts whose reply changed. They are not picked by their scores."""
        before, after = first_by_prompt(self.before), first_by_prompt(self.after)
        pairs = [(before[row], after[row]) for row in after if row in before]
        return sorted(pairs, key=lambda pair: pair[0].text == pair[1].text)[:EXAMPLES]


def first_by_prompt(replies: Iterable[Reply]) -> dict[int, Reply]:
    first: dict[int, Reply] = {}
    for reply in replies:
        first.setdefault(reply.row, reply)
    return first


def scores_by_prompt(replies: Iterable[Reply]) -> dict[int, float]:
    scores = defaultdict(list)
    for reply in replies:
        if reply.score is not None:
            scores[reply.row].append(reply.score)
    return {row: fmean(values) for row, values in scores.items()}


def evaluated_samples(evaluation: Evaluation, problems: list[str]) -> Samples | None:
    folder, results = evaluation.path.parent, evaluation.results
    prefix = evaluation.path.name.removesuffix("results.json")  # `earlier-1.`, if it was set aside
    with optional(path := folder / f"{prefix}samples.jsonl", problems):
        records, is_judged = _read_lines(path), bool(results.get("judge_url"))
        unseen = [one for one in records if not one.get("trained")]
        rows, records = {one["row"] for one in unseen or records}, unseen or records
        before, after = ([one for one in records if one["role"] == role] for role in ("baseline", "model"))
        scores = [[one["gold_score"] for one in side] for side in (before, after)]
        win_rate = None
        if is_judged:
            verdicts = _read_lines(folder / f"{prefix}verdicts.jsonl")
            scores = [
                [0.5] * len(before),
                [one["score"] for one in verdicts if one["role"] == "model" and one["row"] in rows],
            ]
            win_rate = rate_estimate(by_prompt(scores[1], len(after) // len(rows)))
        replies = [
            [
                Reply(one["row"], one["prompt"], one["reply"], one["ended"], one["length"], score)
                for one, score in zip(side, own, strict=True)
            ]
            for side, own in zip((before, after), scores, strict=True)
        ]
        gold = results.get("gold_reward_identity"), results.get("gold_reward_model")
        is_proxy = results.get("gold_reward_is_proxy") or is_own_proxy(Path(results["model"]), *gold)
        other = [OWN_PROXY] if is_proxy and not is_judged else []
        source = "Held-out prompts" if unseen else "Training prompts"
        baseline = "Baseline" if results.get("baseline") else "Chosen reply"
        return Samples(source, baseline, "Model", replies[0], replies[1], other, win_rate, bool(unseen))
    return None


def is_own_proxy(model: Path, identity: str | None, name: str | None) -> bool:
    """Whether a reward is the one that filtered the data of `model`: by content, or by name where that is unknown."""
    if not name:
        return False
    with optional(check := model / "fdpo/reward_check.json", []):
        proxy = read_json(check, 1).get("reward")
        if proxy and identity and (proxy == identity or ":" not in proxy):  # a function's file may have moved
            return proxy == identity
        settings = read_run(run_of(model)).settings
        return Path(str(settings.get("fdpo_reward_model"))).resolve() == Path(name).resolve()
    return False


def write_tracked(folder: Path, name: str, step: int, replies: Sequence[Reply], reward: str | None) -> None:
    """Keep the samples of one evaluation during training. `name` is its metrics' prefix."""
    content = {"step": step, "reward": reward, "samples": [asdict(reply) for reply in replies]}
    write_json(folder / f"tracked_samples/{name}-{step}.json", content, TRACKED_VERSION)


def tracked_samples(run: Run) -> tuple[Samples, int, int] | None:
    """The samples of the run's first evaluation and of its final model's or else its last, with the two steps."""
    paths = sorted(run.folder.glob("tracked_samples/*-*.json"))
    with optional(run.folder / "tracked_samples", run.problems):
        name = paths[0].stem.rpartition("-")[0] if paths else ""
        steps = {int(x.stem.rpartition("-")[2]): x for x in paths if x.stem.rpartition("-")[0] == name}
        if not (reached := sorted(step for step in steps if step <= run.model_step)):
            return None
        first, last = (read_json(steps[step], TRACKED_VERSION) for step in (reached[0], reached[-1]))
        before, after = ([Reply(**fields) for fields in one["samples"]] for one in (first, last))
        gold = str(run.settings.get("eval_gold_reward_model") or "?")
        other = [OWN_PROXY] if is_own_proxy(run.folder, last["reward"], gold) else []
        names = f"Step {reached[0]}", f"Step {reached[-1]}"
        samples = Samples("Tracked during training", *names, before if len(reached) > 1 else [], after, other)
        return samples, reached[0], reached[-1]
    return None


def _read_lines(path: Path) -> list[Json]:
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    require_version(path, records[0]["format_version"] if records else 1, RESULTS_VERSION)
    return records
