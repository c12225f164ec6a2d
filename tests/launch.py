"""Starting real ranks on the CPU."""

import subprocess
import sys


def command(*argv, ranks=2):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *launcher, *map(str, argv)]


def run(*argv, ranks=2, succeeds=True, **options):
    """Run a script on `ranks` processes, and return all that they printed."""
    done = subprocess.run(command(*argv, ranks=ranks), capture_output=True, text=True, timeout=600, **options)
    output = done.stdout + done.stderr
    assert (done.returncode == 0) == succeeds, output[-6000:]
    return output
