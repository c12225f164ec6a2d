#!/bin/bash
# sbatch --nodes 2 scripts/train.sbatch --config zephyr_c2dpo --gradient_accumulation_steps 1
#
# One task for each GPU. For one launcher on each node instead, pass `--ntasks-per-node 1` to sbatch.
# When the job is preempted or nears its time limit, the run saves, and the job is queued again and resumes.
#SBATCH --job-name=c2dpo
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600  # or else torchrun kills a rank that saves for over 30 seconds

# A task that fails ends the others, but only after the time that they may need to finish a save.
srun --wait=300 trl-c2dpo train "$@"
code=$?
if [ "$code" -eq 143 ]; then  # stopped by SIGTERM. `scancel` ends this script too, so it does not get here.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
