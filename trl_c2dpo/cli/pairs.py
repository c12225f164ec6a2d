"""`trl-c2dpo pairs`: build preference pairs from a model's samples, or from scored lists."""

from ..pairs.config import PairsConfig
from .launched import process_group
from .parser import parse_config


def main(argv: list[str]) -> None:
    config = parse_config("pairs", argv, PairsConfig)

    from ..pairs.building import build_pairs
    from .hardware import spread_over_gpus

    is_local = bool(config.model_name_or_path) and not config.model_url
    spread_over_gpus("pairs", argv, wanted=is_local and not config.device_map)
    with process_group():
        build_pairs(config)
