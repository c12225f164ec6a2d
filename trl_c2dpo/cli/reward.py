"""`trl-c2dpo reward`: TRL's `RewardTrainer`, on the tokens that the filter will score."""

from typing import TYPE_CHECKING

from .settings import parse

if TYPE_CHECKING:
    from trl import RewardConfig

    from .training_command import TrainingCommand


def main(argv: list[str]) -> int:
    command: TrainingCommand[RewardConfig] = parse("reward", argv, "trl:RewardConfig")

    from .. import data
    from ..data.preparation import text_only
    from ..data.skips import SkipLists
    from ..data.sources import Data
    from .loading import classifier_arguments
    from .reward_trainer import Trainer
    from .running import run

    def build(train: Data, held_out: Data | None, skip_lists: SkipLists) -> Trainer:
        columns, seed = (
            command.script.dataset_columns,
            command.args.seed if command.args.data_seed is None else command.args.data_seed,
        )

        def pairs(rows: Data, name: str) -> Data:
            with command.args.main_process_first():
                return data.standardize(
                    text_only(rows, "`reward`"), columns=columns, name=name, output_dir=skip_lists, seed=seed
                )

        trainer = Trainer(
            args=command.args,
            train_dataset=pairs(train, "train"),
            eval_dataset=None if held_out is None else pairs(held_out, "eval"),
            **classifier_arguments(command),
        )
        trainer.skip_lists = skip_lists
        return trainer

    return run(command, build)
