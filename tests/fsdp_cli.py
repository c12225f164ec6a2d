"""One rank of `trl-c2dpo`, with FSDP2 allowed on the CPU. With `KILL_AT`, the last rank dies at that step."""

import os
import signal
import sys

import launch
from transformers import DefaultFlowCallback

from trl_c2dpo.cli import main
from trl_c2dpo.internals.shards import local_shard, named_weights

if __name__ == "__main__":
    launch.allow_fsdp_on_cpu()
    step_end = DefaultFlowCallback.on_step_end

    def watched(self, args, state, control, model, **kwargs):
        assert all(local_shard(x).numel() < x.numel() for x in named_weights(model).values() if len(x) > 1)
        if str(state.global_step) == os.environ.get("KILL_AT") and args.process_index:
            os.kill(os.getpid(), signal.SIGKILL)
        return step_end(self, args, state, control, **kwargs)

    DefaultFlowCallback.on_step_end = watched
    sys.exit(main(sys.argv[1:]))
