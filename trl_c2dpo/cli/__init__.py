"""The `trl-c2dpo` command. Each subcommand is a module here with a `main(argv)`, and imports torch only inside it."""

import argparse
import io
import logging
import sys
from importlib import import_module

from ..errors import InputError, RunError

COMMANDS = {
    "train": "train with C2-DPO, filtered DPO or both",
    "sweep": "train and evaluate a grid of settings, and say which is best",
    "sft": "fine-tune on demonstrations, with TRL's SFTTrainer",
    "reward": "train a proxy reward model, with TRL's RewardTrainer",
    "pairs": "build preference pairs from samples or scored lists",
    "check": "show how a data set will be read, without training",
    "evaluate": "measure win rate, gold reward, KL and MT-Bench",
    "report": "write one HTML page that shows what runs did",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="trl-c2dpo", description="C2-DPO and filtered DPO for Hugging Face TRL.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    set_up_output()
    try:
        return import_module(f".{command}", __name__).main(argv[1:]) or 0
    except (InputError, RunError, OSError) as error:
        print(f"trl-c2dpo {command}: error: {error}", file=sys.stderr)
        return 1


def set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale cannot print the user's text
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trl_c2dpo").setLevel(logging.INFO)
