"""A run's verdict, in two parts that are kept apart: what moved, and whether the model got better.

Only held-out samples can say the second, so nothing else makes a verdict green.
"""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .decisions import Decisions, read_decisions
from .evaluations import Evaluation
from .movement import Movement, factor, movements, recent_mean
from .runs import Run
from .samples import OWN_PROXY, Samples, evaluated_samples, scores_by_prompt, tracked_samples

DIVERGED = "The run diverged: its log-ratios are not finite."
NOT_LEARNT = "The rejected replies did better than the chosen ones: the preference was not learnt."


class Trial(NamedTuple):
    """Scored samples of the final model against those of another."""

    samples: Samples
    rival: str
    is_against_start: bool


class Quality(NamedTuple):
    sentence: str
    tone: str | None = None  # None leaves it to the probabilities


@dataclass
class Findings:
    run: Run
    evaluations: Sequence[Evaluation]  # of any model; those of this run's are picked out

    @cached_property
    def movements(self) -> list[Movement]:
        return movements(self.run)

    @cached_property
    def decisions(self) -> Decisions:
        return read_decisions(self.run)

    @property
    def headline(self) -> str:
        if not self.movements:
            if self.run.state and not self.run.step:
                return "No training step was taken, so the model is unchanged."
            return "No log-ratios were recorded, so the effect on the replies is unknown."
        if not all(one.is_finite for one in self.movements):
            return DIVERGED
        first = self.movements[0]
        opening = f"On {first.pairs}, the chosen replies"
        if abs(first.chosen) < first.noise:
            change = "' probability hardly changed" if first.in_rewards else " kept their probability, to within 1%"
            return f"{opening}{change}."
        size = "" if first.in_rewards else f": they became {factor(first.chosen)}"
        return f"{opening} {'lost' if first.chosen < 0 else 'gained'} probability{size}."

    @cached_property
    def quality(self) -> Quality:
        if not self._trials:
            return Quality("Whether the model got better is not known: only scored samples can say.")
        samples, rival, is_against_start = self._trials[0]
        gain, prompts = samples.gain, len(scores_by_prompt(samples.after))
        figure = f"win rate {samples.win_rate:.2f}" if samples.win_rate else f"score {gain:+.3g}"
        figure = f"{figure}, on {prompts:,} held-out prompts"
        if not gain.is_clear:
            return Quality(f"Its samples cannot be told from those of {rival}: {figure}.")
        if not is_against_start:
            side = "above" if gain.is_above_zero else "below"
            return Quality(f"Its samples score {side} {rival}, which is not where it started: {figure}.")
        if gain.is_below_zero:
            return Quality(f"The model got worse: {figure}.", "bad")
        if self._doubts or any(one.is_against_start and one.samples.gain.is_below_zero for one in self._trials):
            return Quality(f"Its samples score higher, but that does not show a better model: {figure}.", "warn")
        return Quality(f"The model got better: {figure}.", "good")

    @property
    def tone(self) -> str:
        if self.headline == DIVERGED:
            return "bad"
        if self.quality.tone:
            return self.quality.tone
        fell = any(one.chosen <= -one.noise or one.rejected - one.chosen >= one.noise for one in self.movements)
        return "warn" if fell or self.warnings else "neutral"

    @cached_property
    def samples(self) -> list[Samples]:
        """All that there are of this run's model."""
        found = [samples for _, samples in self._evaluated] + ([self._tracked[0]] if self._tracked else [])
        return found + ([self.decisions.samples] if self.decisions.samples else [])

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(f"{one.source}: {flag.text}" for one in self.samples for flag in one.flags))

    @property
    def notes(self) -> list[str]:
        run, notes = self.run, []
        if self.movements and (first := self.movements[0]).is_finite:
            if not first.is_unseen:
                notes.append("No unseen pairs were measured, and a model can learn trained ones by heart.")
            if first.rejected - first.chosen >= first.noise:
                notes.append(NOT_LEARNT)
            elif first.chosen <= -first.noise:
                notes.append("Both fell, so probability went to text that nobody rated. That can help or harm.")
        if any(one.is_on_training_data(run) or not samples.is_held_out for one, samples in self._evaluated):
            notes.append("An evaluation used the training prompts, so it does not count.")
        if run.held_out == []:
            notes.append("The eval set repeats the training pairs, so it does not count as held out.")
        kept, dropped = run.series("fdpo/kept"), run.series("fdpo/dropped")
        if kept and dropped:
            passes, total = "1 pass" if len(kept) == 1 else f"{len(kept)} passes", kept[0][1] + dropped[0][1]
            notes.append(f"The filter kept {kept[-1][1]:,.0f} of {total:,.0f} pairs after {passes}.")
        if run.from_checkpoint:
            notes.append(
                f"The run has not finished (cut short, or still going): this is its checkpoint at step {run.step}."
            )
        return notes

    @property
    def next_step(self) -> tuple[str, str] | None:
        """What to do next, and its command. Words in capitals are for the user to fill in."""
        run, settings = self.run, self.run.settings
        if not run.step or self.headline == DIVERGED:
            return None
        judged = [one for one in self._trials if one.is_against_start and OWN_PROXY not in one.samples.flags]
        if judged:
            if "dataset_name" not in settings:  # a script began the run
                return "To choose lambda, compare runs", "trl-c2dpo sweep --config RECIPE --gold_reward_model REWARD"
            config, folder = run.folder / "resolved_config.yaml", f"{run.folder.resolve()}-sweep"
            words = ["sweep", "--config", config, "--output_dir", folder, *self._judge_flags(judged[0].samples)]
            return "To choose lambda", shlex.join(["trl-c2dpo", *map(str, words)])
        model = run.folder / f"checkpoint-{run.step}" if run.from_checkpoint else run.folder
        words = ["evaluate", "--model", model, "--baseline", run.starting_model or "STARTING_MODEL"]
        if settings.get("dataset_name") and run.held_out:
            data = {name: settings.get(name) for name in ("dataset_name", "dataset_config", "dataset_data_dir")}
            data |= {"dataset_split": settings.get("dataset_test_split"), "dataset_columns": run.dataset_columns}
            words += [x for name, value in data.items() if value and value != "test" for x in (f"--{name}", value)]
        else:
            words += ["--dataset_name", "HELD_OUT_PROMPTS"]
        words += ["--output_dir", run.folder / "eval", "--gold_reward_model", "REWARD"]
        advice = "To find out, with a reward model or `module:function` as REWARD"
        return advice, shlex.join(["trl-c2dpo", *map(str, words)])

    @property
    def penalty(self) -> str:
        """What the penalty cost at the end of the run. Neither it nor the log-ratios can choose lambda."""
        run = self.run
        base, penalty = run.series("c2/base_loss"), run.series("c2/penalty")
        # An unfinished run that Python began has no file with its settings.
        if run.settings.get("c2_lambda", any(value for _, value in penalty)) == 0 or not penalty or not base:
            return "This run had no penalty."
        loss, cost = recent_mean(base), recent_mean(penalty)
        if not math.isfinite(loss + cost):
            return "The losses are not finite."
        facts = f"At the end the base loss was {loss:.3g} and the penalty {cost:.3g}."
        # With sparse logs the first loss may already be low, so the accuracy has a say too.
        stalled = loss >= 0.9 * base[0][1] and recent_mean(run.series("rewards/accuracies") or [(0, 0.5)]) < 0.7
        return (
            f"{facts} The penalty dominates, and the base loss has hardly fallen."
            if cost > loss and stalled
            else facts
        )

    @cached_property
    def _evaluated(self) -> list[tuple[Evaluation, Samples]]:
        """Newest first."""
        own = [one for one in self.evaluations if one.is_of(self.run)]
        own.sort(key=lambda one: -one.path.stat().st_mtime)
        return [(one, samples) for one in own if (samples := evaluated_samples(one, self.run.problems))]

    @cached_property
    def _tracked(self) -> tuple[Samples, int, int] | None:
        return tracked_samples(self.run)

    @cached_property
    def _trials(self) -> list[Trial]:
        """The most telling comes first: against the starting model, and by a judge that is not the filter's."""
        trials = []
        for evaluation, samples in self._evaluated:
            baseline = evaluation.results.get("baseline")
            is_start = baseline is not None and self.run.started_from(baseline)
            rival = "the starting model" if is_start else baseline or "the chosen replies"
            if samples.is_held_out and not evaluation.is_on_training_data(self.run):
                trials.append(Trial(samples, rival, is_start))
        if self._tracked and self.run.held_out != []:
            samples, first, last = self._tracked
            if last == self.run.model_step:
                trials.append(
                    Trial(samples, f"the model at step {first}" if first else "the starting model", not first)
                )
        trials = [one for one in trials if one.samples.gain.mean is not None]
        return sorted(trials, key=lambda one: (not one.is_against_start, OWN_PROXY in one.samples.flags))

    @property
    def _doubts(self) -> bool:
        """Whether the deciding samples have a flag, or any other held-out ones have degenerated."""
        others = (flag for one in self._trials if one.is_against_start for flag in one.samples.flags)
        return bool(self._trials[0].samples.flags) or any(flag != OWN_PROXY for flag in others)

    def _judge_flags(self, samples: Samples) -> list[object]:
        for results in (one.results for one, own in self._evaluated if own is samples):
            if results.get("judge_url"):
                return ["--judge_url", results["judge_url"], "--judge_model", results["judge"]]
            label = ["--gold_reward_label", results["gold_reward_label"]] if results.get("gold_reward_label") else []
            return ["--gold_reward_model", results["gold_reward_model"], *label]
        return ["--gold_reward_model", self.run.settings.get("eval_gold_reward_model") or "REWARD"]
