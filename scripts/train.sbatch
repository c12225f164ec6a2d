#!/bin/bash
# sbatch --nodes 2 scripts/train.sbatch --config zephyr_c2dpo --gradient_accumulation_steps 1
#
# One task for each GPU. For one launcher on each node instead, pass `--ntasks-per-node 1` to sbatch.
# When the job is preempted or nears its time limit, the run saves, and the job is queued again and resumes.
#SBATCH --job-name=c2dpo
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600  # or else torchrun kills a rank that saves for over 30 seconds

# Ten minutes before the limit, stop the run. If a filter pass keeps it from saving in time, requeue all the same.
trap 'stopping=1; scancel --signal=TERM "$SLURM_JOB_ID"; (sleep 480; scontrol requeue "$SLURM_JOB_ID") >/dev/null &' USR1

# A task that fails ends the others, but only after the time that they may need to finish a save.
srun --wait=300 trl-c2dpo train "$@" &
step=$!
wait "$step"
code=$?
if [ -n "$stopping" ]; then  # the trap cut that wait short
    wait "$step"
    code=$?
fi

# The exit code cannot tell a stop from a failure: after SIGTERM, torchrun's is 1.
if [ "$code" -ne 0 ] && { [ -n "$stopping" ] || scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
