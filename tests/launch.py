"""Starting real ranks on the CPU."""

import subprocess
import sys

from accelerate import DistributedType
from accelerate.state import AcceleratorState


def command(*argv, ranks=2):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *launcher, *map(str, argv)]


def run(*argv, ranks=2, succeeds=True, **options):
    """Run a script on `ranks` processes, and return all that they printed."""
    done = subprocess.run(command(*argv, ranks=ranks), capture_output=True, text=True, timeout=600, **options)
    output = done.stdout + done.stderr
    assert (done.returncode == 0) == succeeds, output[-6000:]
    return output


def allow_fsdp_on_cpu():
    """accelerate offers FSDP on accelerators only. Each rank calls this before it builds a trainer."""
    original = AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.fsdp_plugin = fsdp_plugin
            if state._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state._mixed_precision)
        if vars(state).get("fsdp_plugin"):
            state.distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = init
