"""Starting under `srun`, with the variables that its manual lists."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from test_sweep import write

from trl_c2dpo.cli import hardware, main, slurm
from trl_c2dpo.errors import InputError

SBATCH = Path(__file__).parents[1] / "scripts/train.sbatch"


def task(number, per_node, nodes, **more):
    layout = f"{per_node}(x{nodes})" if nodes > 1 else per_node
    values = {"JOB_ID": 77, "STEP_ID": 0, "PROCID": number, "LOCALID": number % per_node, "NODEID": number // per_node}
    values |= {"NTASKS": per_node * nodes, "STEP_NUM_TASKS": per_node * nodes, "STEP_TASKS_PER_NODE": layout}
    values |= {"STEP_NUM_NODES": nodes, "STEP_NODELIST": "gpu[07-08,12],other"} | more
    return {f"SLURM_{name}": str(value) for name, value in values.items() if value is not None}


@pytest.fixture
def start(monkeypatch):
    """Returns the command that would replace the process, or else the rank's variables."""

    def run(variables, gpus):
        environment, replaced = dict(variables), []
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(os, "execv", lambda _, argv: replaced.extend(argv))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(hardware, "require_usable_gpus", lambda: None)
        hardware.spread_over_gpus("train", [])
        return " ".join(replaced) or {name: value for name, value in environment.items() if name not in variables}

    return run


@pytest.mark.parametrize(("gpus", "local_rank"), [(8, "3"), (1, "0")])
def test_one_task_for_each_gpu_is_one_rank(start, gpus, local_rank):
    found = start(task(11, 8, 2), gpus)
    assert (
        found.pop("MASTER_PORT")
        == start(task(0, 8, 2), gpus)["MASTER_PORT"]
        != start(task(0, 8, 2, JOB_ID=78), gpus)["MASTER_PORT"]
    )
    assert found == {
        "RANK": "11",
        "WORLD_SIZE": "16",
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": "8",
        "MASTER_ADDR": "gpu07",
    }


def test_one_task_for_each_node_launches_its_ranks(start):
    assert "--nnodes=2 --node-rank=1 --master-addr=gpu07 --master-port=" in start(task(1, 1, 2), 8)
    assert start(task(1, 1, 2) | {"LOCAL_RANK": "5"}, 8) == {}  # as under `srun torchrun`


@pytest.mark.parametrize("more", [{"STEP_ID": None}, {"STEP_ID": 4294967290}, {"PTY_PORT": 1}, {"STEP_NUM_TASKS": 1}])
def test_a_process_that_runs_alone_waits_for_nobody(start, more):
    assert "--standalone" in start(task(0, 8, 1, **more), 8)


def test_more_tasks_than_gpus(start):
    with pytest.raises(InputError, match="8 tasks on a node with 4 GPUs"):
        start(task(0, 8, 1), 4)


def test_uneven_nodes_and_the_users_own_address():
    step = slurm.current_step(
        task(4, 2, 3, STEP_TASKS_PER_NODE="2(x2),1") | {"MASTER_ADDR": "head", "MASTER_PORT": "9"}
    )
    assert (step.tasks_per_node, step.address, step.port) == ([2, 2, 1], "head", 9)
    assert list(map(slurm.first_host, ["a,b", "r[1-2]n[03,05]"])) == ["a", "r1n03"]


def test_two_tasks_train_one_model(tmp_path, model_dir):
    write(tmp_path / "pairs.jsonl", tiny.pairs(8))
    flags = (
        f"train --model_name_or_path {model_dir} --dataset_name {tmp_path}/pairs.jsonl --optim sgd --learning_rate 0.1"
    )
    port = {"MASTER_PORT": str(hardware.free_port())}
    tasks = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "trl_c2dpo.cli",
                *f"{flags} --output_dir {tmp_path}/two --per_device_train_batch_size 2".split(),
            ],
            env=os.environ | task(number, 2, 1) | port,
        )
        for number in range(2)
    ]
    assert [one.wait(600) for one in tasks] == [0, 0]
    assert main(f"{flags} --output_dir {tmp_path}/one --per_device_train_batch_size 4".split()) == 0
    torch.testing.assert_close(*(load_file(tmp_path / f"{name}/model.safetensors") for name in ("one", "two")))


@pytest.mark.parametrize(
    ("srun", "preempted", "code", "requeues"),
    [
        ("exit 0", "None", 0, False),
        ("exit 1", "None", 1, False),
        ("exit 1", "2027-01-04T10:00:00", 1, True),
        ("kill -USR1 $PPID; until [ -e signalled ]; do /bin/sleep 0.01; done; exit 1", "None", 1, True),
    ],
)
def test_the_batch_script_requeues_only_a_run_that_was_stopped(tmp_path, srun, preempted, code, requeues):
    programs = {"srun": srun, "scontrol": f"echo PreemptTime={preempted}", "scancel": "touch signalled"}
    for name, body in (programs | {"sleep": "kill $PPID"}).items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{name} $@" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "77"}
    assert subprocess.run(["bash", SBATCH, "--config", "x"], env=environment, cwd=tmp_path).returncode == code
    calls = (tmp_path / "calls").read_text()
    assert "trl-c2dpo train --config x" in calls and calls.count("scontrol requeue 77") == requeues
