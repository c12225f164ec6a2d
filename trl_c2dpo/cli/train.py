"""`trl-c2dpo train`."""

from typing import TYPE_CHECKING

from .settings import parse

if TYPE_CHECKING:
    from ..config import C2DPOConfig
    from .training_command import TrainingCommand


def main(argv: list[str]) -> int:
    return train(parse("train", argv, "trl_c2dpo.config:C2DPOConfig"))


def train(command: "TrainingCommand[C2DPOConfig]") -> int:
    from ..trainer import C2DPOTrainer
    from .loading import policy_arguments
    from .running import run

    return run(
        command,
        lambda train, held_out, _: C2DPOTrainer(
            args=command.args, train_dataset=train, eval_dataset=held_out, **policy_arguments(command, by_name=True)
        ),
    )
