"""`trl-c2dpo reward`: TRL's `RewardTrainer`, on the tokens that the filter will score."""

from typing import TYPE_CHECKING

from .settings import parse

if TYPE_CHECKING:
    from trl import RewardConfig

    from .training_command import TrainingCommand


def main(argv: list[str]) -> int:
    command: TrainingCommand[RewardConfig] = parse("reward", argv, "trl:RewardConfig")

    from .loading import classifier_arguments
    from .reward_trainer import Trainer
    from .running import run

    columns = command.script.dataset_columns
    return run(
        command,
        lambda train, held_out, skip_lists: Trainer(
            command.args, train, held_out, columns, skip_lists, **classifier_arguments(command)
        ),
    )
