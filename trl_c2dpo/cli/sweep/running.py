"""A sweep from start to end: check the inputs, train each run, evaluate each, and compare them."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from datasets.utils import logging as datasets_logging
from transformers.utils import logging as transformers_logging

from ...errors import RunError
from ...evaluation.cached_models import positions_of
from ...evaluation.evaluator import Evaluator
from ...generation import rollout
from ...generation.rollout import Exchange
from ...runs.folder import FINISHED_FILE, sole_run
from ...system import loading, ranks
from ..hardware import free_port
from ..launched import process_group, use_own_device
from ..running import CUT_SHORT
from .child import FAILED, train_in_child
from .inputs import Inputs, claim, read_inputs, require_free
from .plan import Plan, name_of
from .results import write_results

LOG_LINES_SHOWN = 30


def run_sweep(plan: Plan) -> int:
    """Returns the exit code. Every rank calls this."""
    with process_group(takes_device=False), _quiet():  # the device's memory is for the runs
        ranks.on_main(lambda: require_free(plan.output_dir))
        with sole_run(plan.output_dir):
            inputs = ranks.on_main(lambda: read_inputs(plan))
            plan, count = inputs.plan, len(plan.points)
            ranks.on_main(lambda: claim(inputs))
            _check_evaluation(inputs)

            failures: dict[str, str] = {}
            for number, point in enumerate(plan.points, 1):
                if ranks.on_main((plan.folder(point) / FINISHED_FILE).exists):
                    continue
                name, suffix = name_of(point), f".rank-{ranks.rank()}" if ranks.rank() else ""
                log = plan.output_dir / f"logs/{name}{suffix}.log"
                _say(f"Training {number} of {count}: {name}. Its output is in {log}")
                code = train_in_child(plan.values_of(point), plan.force_deepspeed, log, ranks.on_main(free_port))
                if code == CUT_SHORT:
                    _say("SIGTERM stopped the sweep. Run the same command to go on.")
                    return CUT_SHORT
                if code not in (0, FAILED):  # the other ranks may never come, so this one does not wait for them
                    raise RunError(f"The run {name} failed with exit code {code}. {log} ends:\n{_end_of(log)}")
                if any(ranks.gather(code)):
                    failures[name] = ranks.gather(_end_of(log).rpartition("error: ")[2])[0]

            use_own_device()
            _say(f"Evaluating on {len(inputs.prompts):,} held-out prompts.")
            for point in plan.points:
                if name_of(point) not in failures:
                    try:
                        Evaluator(plan.evaluation_of(point), inputs.prompts, plan.output_dir / "cache").run()
                    except RunError as error:  # on every rank
                        failures[name_of(point)] = str(error)
            _say(ranks.on_main(lambda: write_results(plan, failures)))
    return 1 if failures else 0


def _check_evaluation(inputs: Inputs) -> None:
    """Whatever would stop the evaluation should do so before the training."""
    config, row = dataclasses.replace(inputs.plan.evaluation, checkpoints=False), inputs.prompts[0]
    gold = Evaluator(config, inputs.prompts, config.output_dir / "cache").gold
    options = loading.inference_options(config, config.baseline_revision)
    if not config.baseline_url:
        positions_of(str(config.baseline), options)
    if gold and gold.reward.function and row.get("chosen"):
        with loading.explaining_failure(config.model, "a language model") as name:
            processing_class = loading.load_processing_class(name, options)
        rollout.score(gold.reward, [row], [[Exchange(row["prompt"], row["chosen"])]], processing_class)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Leave the screen to the table. Warnings, and the bars of sampling that takes long, still show."""
    logger, libraries = logging.getLogger("trl_c2dpo"), (datasets_logging, transformers_logging)
    level, shown = logger.level, [library for library in libraries if library.is_progress_bar_enabled()]
    logger.setLevel(logging.WARNING)
    for library in shown:
        library.disable_progress_bar()
    try:
        yield
    finally:
        logger.setLevel(level)
        for library in shown:
            library.enable_progress_bar()


def _say(text: str) -> None:
    if ranks.rank() == 0:
        print(text, flush=True)


def _end_of(log: Path) -> str:
    lines = log.read_bytes().decode(errors="replace").strip().split("\n")
    return "\n".join(line.rpartition("\r")[2] for line in lines[-LOG_LINES_SHOWN:])
