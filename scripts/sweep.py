"""`trl-c2dpo sweep`, as a file for `accelerate launch` and `torchrun`."""

import sys

from trl_c2dpo.cli import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
