#!/bin/bash
# Usage: sbatch train.sbatch train.py ARGUMENTS..., from the folder that holds entrypoint.sh.
#SBATCH --nodes=64 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --mem=0
#SBATCH --time=24:00:00 --signal=TERM@180
#SBATCH --requeue --open-mode=append

# SIGTERM here means that Slurm has cancelled or requeued the job. Leave, once srun has written the log.
trap 'exit 143' TERM

# A new store at each of torchrun's restarts, so that no rank reads the last attempt's addresses.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# The first node to finish must not end the others, which may still be writing.
srun --kill-on-bad-exit=0 --wait=0 ./entrypoint.sh \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" --max-restarts 10 \
    --rdzv-backend c10d --rdzv-endpoint "$(scontrol show hostnames | head -1):29500" --rdzv-id "$SLURM_JOB_ID" "$@"
status=$?

# Slurm does not requeue a job that leaves at its warning.
if [ $status = 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
