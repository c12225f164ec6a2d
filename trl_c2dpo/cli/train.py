"""`trl-c2dpo train`."""

from typing import Any

from .settings import parse


def main(argv: list[str]) -> None:
    job = parse("train", argv, "trl_c2dpo.config:C2DPOConfig")

    from ..trainer import C2DPOTrainer
    from .loading import model_arguments
    from .running import run

    def build() -> Any:
        train, held_out = job.datasets()
        return C2DPOTrainer(args=job.args, train_dataset=train, eval_dataset=held_out, **model_arguments(job))

    run(job, build)
