"""Making one recipe run on what is there: several GPUs, one, or none."""

import copy
import json
import logging
import os
import socket
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import patch_environment

from ..errors import InputError
from ..system.devices import require_c_compiler, require_usable_gpus
from . import slurm

logger = logging.getLogger(__name__)


def is_launched() -> bool:
    return "LOCAL_RANK" in os.environ


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def spread_over_gpus(command: str, argv: list[str], wanted: bool = True) -> None:
    """Become one of the ranks, unless a launcher has seen to that.

    A task of `srun` is one. With several GPUs to itself, if they are `wanted`, this process is replaced by torchrun,
    which starts a rank for each.
    """
    if wanted:
        require_usable_gpus()
    if is_launched():
        return
    step, gpus = slurm.current_step(os.environ), torch.cuda.device_count() if wanted else 0
    is_single = "ACCELERATE_MIXED_PRECISION" in os.environ  # `accelerate launch --num_processes 1`
    if gpus > 1 and not is_single and (step is None or step.is_one_task_per_node):
        launcher = ["-m", "torch.distributed.run", *(step.torchrun_flags if step else ["--standalone"])]
        os.execv(
            sys.executable, [sys.executable, *launcher, "--nproc-per-node=gpu", "-m", "trl_c2dpo.cli", command, *argv]
        )
    elif step:
        os.environ.update(step.rank_variables(gpus))
        if gpus > (tasks := step.tasks_per_node[step.node]) and not step.local_task:
            logger.warning("This node has %d GPUs, but only %d tasks to use them.", gpus, tasks)


def adapted(values: dict[str, object], force_deepspeed: bool) -> dict[str, object]:
    """The settings for this machine. Starts the process group if DeepSpeed needs one."""
    values = copy.deepcopy(values)
    if not values["use_cpu"]:
        require_usable_gpus()
        if uses_triton(values):
            require_c_compiler()
    has_accelerator = torch.accelerator.is_available()
    if not has_accelerator and not values["use_cpu"]:
        logger.info("No GPU was found, so this runs on the CPU in fp32. For bf16, pass `--use_cpu --bf16`.")
        values.update(use_cpu=True, bf16=False, fp16=False, tf32=None)
    if values["use_cpu"] and values["deepspeed"] and not is_launched() and not force_deepspeed:
        logger.info("One CPU process has nothing to shard, so DeepSpeed is not used.")
        values["deepspeed"] = None
    if values["fsdp"] and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        logger.info("One process has nothing to shard, so FSDP is not used.")
        values["fsdp"] = values["fsdp_config"] = None
    if values["deepspeed"] or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        start_deepspeed(values, has_accelerator)
    return values


def uses_triton(values: Mapping[str, object]) -> bool:
    """TRL's DPO and SFT trainers run their output layer in Triton. A reward model has no such layer."""
    trains_reward = "center_rewards_coefficient" in values
    return not trains_reward or bool(values["torch_compile"] or values["use_liger_kernel"])


def start_deepspeed(values: dict[str, object], has_accelerator: bool) -> None:
    if not find_spec("deepspeed"):
        raise InputError(
            "This run uses DeepSpeed. Install the `deepspeed` extra of trl-c2dpo, or pass `--deepspeed ''`."
        )
    if values["deepspeed"]:
        values["deepspeed"] = config = read_deepspeed_config(values["deepspeed"])
        zero = config.get("zero_optimization")
        if isinstance(zero, dict) and zero.get("stage") == 3:  # or else the saved folder has no weights
            zero["stage3_gather_16bit_weights_on_model_save"] = True
    if not is_launched():  # a bare `accelerate launch` on one GPU; DeepSpeed would go looking for MPI
        port = str(free_port())
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    if not has_accelerator:  # on a CPU, accelerate runs DeepSpeed only with `use_cpu` off and the gloo backend
        with patch_environment(ACCELERATE_USE_DEEPSPEED="true"):
            PartialState(backend="gloo")
        given = values["accelerator_config"] or {}
        if not isinstance(given, dict):
            raise InputError("With DeepSpeed on a CPU, give `accelerator_config` as a mapping in the YAML file.")
        configured = {**given, "use_configured_state": True}
        values.update(use_cpu=False, ddp_backend="gloo", accelerator_config=configured)


def read_deepspeed_config(source: object) -> dict[str, object]:
    if isinstance(source, dict):
        return source
    text = str(source)
    try:
        return json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except ValueError as error:
        raise InputError(f"The DeepSpeed config {source} is not valid JSON: {error}") from None
