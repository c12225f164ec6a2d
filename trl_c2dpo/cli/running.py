"""What every training command does around its trainer: check the folder, resume, train, save, and mark the end."""

import logging
import signal
from collections.abc import Callable
from pathlib import Path

from datasets import Dataset
from trl import SFTConfig

from ..data.skips import SkipLists
from ..data.sources import Data
from ..errors import InputError, RunError
from ..internals import overridden
from ..internals.launching import ignore_boolean_buffers
from ..internals.quantization import keep_qlora_trainable
from ..runs.disk import require_room
from ..runs.folder import FINISHED_FILE, is_in_use, saving_to, sole_run
from ..runs.resolved_config import write_config
from ..runs.resumable import ResumableTrainer
from ..system import ranks
from ..system.files import write_json
from .loading import weightless_model
from .resuming import starting_checkpoint
from .training_command import TrainerConfig, TrainingCommand

logger = logging.getLogger(__name__)

CUT_SHORT = 128 + signal.SIGTERM  # the exit code that a shell gives for that signal
UNASKED_PAIRS = 1000  # enough to know an accuracy within 3 points


def run(
    command: TrainingCommand[TrainerConfig], build_trainer: Callable[[Data, Data | None, SkipLists], ResumableTrainer]
) -> int:
    """`build_trainer` is given the raw training and held-out rows. Returns the exit code."""
    if ranks.rank():
        logging.getLogger("trl_c2dpo").setLevel(logging.ERROR)
    args, output_dir = command.args, command.output_dir
    checkpoint = ranks.on_main(lambda: starting_checkpoint(command))
    with sole_run(output_dir):
        train, held_out, load_held_out = command.datasets()
        ranks.on_main(lambda: require_room_for(command, train))
        trainer = build_trainer(train, held_out, SkipLists(output_dir, args.should_save, is_in_use(output_dir)))
        if held_out is None and not isinstance(args, SFTConfig):
            hold_out_unasked(trainer, command, load_held_out)
        trainer.command_settings = command.values
        keep_qlora_trainable(trainer.model, trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
        if command.script.ignore_bias_buffers:
            ignore_boolean_buffers(trainer.model)
        reports = getattr(args, "write_report", None)
        with trainer.sigterm.listening():
            with overridden(args, **{"write_report": False} if reports else {}):  # the model is saved first
                result = trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            if not trainer.state.global_step:
                raise RunError(f"No step was taken, so no model is saved in {output_dir}. The lines above say why.")
            with saving_to(output_dir):
                if not trainer.sigterm.cut_short:
                    save_model(trainer, command)
                if reports is not False:
                    trainer.write_training_report()
                if not trainer.sigterm.cut_short:
                    ranks.on_main(lambda: write_json(output_dir / FINISHED_FILE, result.metrics, 1))
    logger.info("Run the same command to go on." if trainer.sigterm.cut_short else f"The model is in {output_dir}.")
    ranks.gather(None)  # no rank leaves while another still needs it
    trainer.end()
    return CUT_SHORT if trainer.sigterm.cut_short else 0


def hold_out_unasked(
    trainer: ResumableTrainer, command: TrainingCommand[TrainerConfig], load: Callable[[], Data | None]
) -> None:
    """A test split serves the checks at the start and the end of a run, even unasked. It cannot stop one."""
    try:
        with command.args.main_process_first():
            rows = load()
        if isinstance(rows, Dataset):
            trainer.hold_out(rows.take(min(len(rows), UNASKED_PAIRS)))
    except InputError as error:
        logger.warning("The `%s` split is not used: %s", command.script.dataset_test_split, error)


def require_room_for(command: TrainingCommand[TrainerConfig], train: Data) -> None:
    if model := weightless_model(command):
        # Packing makes fewer steps, by a share that only the trainer will know.
        rows = None if getattr(command.args, "packing", False) else getattr(train, "num_rows", None)
        require_room(
            command.args, model, rows, saves_reference="beta" in command.values and not hasattr(model, "peft_config")
        )


def save_model(trainer: ResumableTrainer, command: TrainingCommand[TrainerConfig]) -> None:
    output_dir, dataset = command.output_dir, command.script.dataset_name
    ranks.on_main(lambda: write_config(output_dir, command.values))
    is_on_hub = dataset and "://" not in dataset and not Path(dataset).exists()
    trainer.create_model_card(output_dir.name, dataset_name=dataset if is_on_hub else None)
    trainer.save_state()
    trainer.save_model()
