"""`trl-c2dpo evaluate`: win rate, gold reward, KL and MT-Bench."""

import argparse
import contextlib
import dataclasses
import os
import typing
from collections.abc import Iterator
from datetime import timedelta

from ..evaluation.settings import Settings


def main(argv: list[str]) -> None:
    settings = Settings(**vars(_parser().parse_args(argv)))

    from .. import ranks
    from ..evaluation.job import Job
    from ..evaluation.outputs import summary

    with _process_group():
        results = Job(settings).run()
        if ranks.rank() == 0:
            print(f"{summary(results)}\nResults, samples and report.html are in {settings.output_dir}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trl-c2dpo evaluate",
        description="Compare a model's samples with a baseline's. Nothing is sent anywhere without --judge_url.",
    )
    for field in dataclasses.fields(Settings):
        kind, *_ = typing.get_args(field.type) or [field.type]
        text, required = field.metadata["help"], field.default is dataclasses.MISSING
        if kind is bool:
            parser.add_argument(f"--{field.name}", action="store_true", help=text)
        else:
            parser.add_argument(
                f"--{field.name}",
                type=kind,
                required=required,
                default=field.default,
                metavar=field.name.rpartition("_")[2].upper(),
                help=text if required or field.default is None else f"{text} (default: {field.default})",
            )
    return parser


@contextlib.contextmanager
def _process_group() -> Iterator[None]:
    """Under a launcher, join the other ranks. They trade only Python objects, and wait as long as a judge takes."""
    import torch.distributed as dist

    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield
    finally:
        dist.destroy_process_group()
