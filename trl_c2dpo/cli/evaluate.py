"""`trl-c2dpo evaluate`: win rate, gold reward, KL and MT-Bench."""

from ..evaluation.config import EvaluationConfig
from .launched import process_group
from .parser import parse_config


def main(argv: list[str]) -> None:
    config = parse_config("evaluate", argv, EvaluationConfig)

    from ..evaluation.evaluator import Evaluator
    from ..evaluation.outputs import report_path, summary
    from ..system import ranks
    from .hardware import spread_over_gpus

    spread_over_gpus("evaluate", argv, wanted=not (config.device_map or config.model_url))
    with process_group():
        results = Evaluator(config).run()
        if ranks.rank() == 0:
            page = report_path(config.output_dir).name
            print(f"{summary(results)}\nResults, samples and {page} are in {config.output_dir}")
