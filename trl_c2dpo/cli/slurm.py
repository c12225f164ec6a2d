"""Reading a task's place in an `srun` step from Slurm's variables, which torch and accelerate do not know."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import InputError

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # ids from here on are the batch script, `salloc`'s shell and the like
PORTS = range(15000, 30000)  # below those that Linux hands out by itself


@dataclass(frozen=True)
class Step:
    task: int
    tasks: int
    local_task: int
    tasks_per_node: list[int]
    node: int
    address: str  # of the first task, where the ranks meet
    port: int

    @property
    def is_one_task_per_node(self) -> bool:
        return set(self.tasks_per_node) == {1}

    def rank_variables(self, gpus: int) -> dict[str, str]:
        """What `torchrun` would set, for a task that is one rank and sees `gpus`."""
        neighbours = self.tasks_per_node[self.node]
        if 1 < gpus < neighbours:
            raise InputError(f"srun started {neighbours} tasks on a node with {gpus} GPUs. Start one for each GPU.")
        values = {
            "RANK": self.task,
            "WORLD_SIZE": self.tasks,
            "LOCAL_RANK": 0 if gpus == 1 else self.local_task,  # `--gpus-per-task` shows each task its own GPU alone
            "LOCAL_WORLD_SIZE": neighbours,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
        }
        return {name: str(value) for name, value in values.items()}

    @property
    def torchrun_flags(self) -> list[str]:
        """For a task that launches its node's ranks."""
        flags = {"nnodes": self.tasks, "node-rank": self.task, "master-addr": self.address, "master-port": self.port}
        return [f"--{name}={value}" for name, value in flags.items()]


def current_step(variables: Mapping[str, str]) -> Step | None:
    """None unless this is one of several tasks. A batch script and `srun --pty` count tasks, but run alone."""

    def first(*names: str, default: str = "") -> str:
        return next(filter(None, (variables.get(f"SLURM_{name}") for name in names)), default)

    step, tasks = first("STEP_ID", "STEPID"), int(first("STEP_NUM_TASKS", "NTASKS", default="1"))
    if not step.isdecimal() or int(step) >= FIRST_SPECIAL_STEP or tasks < 2 or first("PTY_PORT"):
        return None
    nodes = int(first("STEP_NUM_NODES", "JOB_NUM_NODES", "NNODES", default="1"))
    layout = first("STEP_TASKS_PER_NODE", "TASKS_PER_NODE", default=f"{tasks // nodes}(x{nodes})")
    per_node = [int(n) for n, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout) for _ in range(int(times or 1))]
    host = "127.0.0.1" if len(per_node) == 1 else first_host(first("STEP_NODELIST", "JOB_NODELIST", "NODELIST"))
    port = PORTS[(int(first("JOB_ID", "JOBID", default="0")) * 101 + int(step)) % len(PORTS)]
    return Step(
        task=int(first("PROCID")),
        tasks=tasks,
        local_task=int(first("LOCALID", default="0")),
        tasks_per_node=per_node,
        node=int(first("NODEID", default="0")),
        address=variables.get("MASTER_ADDR") or host,
        port=int(variables.get("MASTER_PORT") or port),
    )


def first_host(nodes: str) -> str:
    """`gpu[07-09,12],login1` starts with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
