"""Running `train` in a process of its own, which gives back all its memory and keeps no state of DeepSpeed's.

Under a launcher each rank starts one, and those find each other on a new port.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

from ...errors import InputError, RunError
from .. import set_up_output

FAILED = 3  # the exit code of a run that stopped in good order, as when it diverged


def train_in_child(values: dict[str, object], force_deepspeed: bool, log: Path, port: int) -> int:
    """Returns the exit code. SIGTERM is passed on, and counts as the cause even if the run had just finished."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    if "MASTER_PORT" in environment:
        environment.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    log.parent.mkdir(parents=True, exist_ok=True)
    signalled = threading.Event()
    with (
        log.open("ab") as output,
        subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment
        ) as child,
    ):

        def pass_on(*_: object) -> None:
            signalled.set()
            child.terminate()

        before = signal.signal(signal.SIGTERM, pass_on)
        try:
            assert child.stdin
            pickle.dump((values, force_deepspeed), child.stdin)  # not as flags or a file, since they may hold a token
            child.stdin.flush()
            code = child.wait()
        finally:
            signal.signal(signal.SIGTERM, before)
    return 128 + signal.SIGTERM if signalled.is_set() or code == -signal.SIGTERM else code


def main() -> int:
    values, force_deepspeed = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    set_up_output()

    from ...config import C2DPOConfig
    from ..train import train
    from ..training_command import command_of

    try:
        return train(command_of(C2DPOConfig, values, force_deepspeed))
    except (InputError, RunError, OSError) as error:
        print(f"\nerror: {error}", file=sys.stderr)
        return FAILED if isinstance(error, RunError) else 1


def _end_with_parent() -> None:
    """The pipe closes when the sweep is killed. Training on would keep the folder from the next attempt."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main())
