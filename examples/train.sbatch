#!/usr/bin/env bash
# One job on 4 nodes of 8 GPUs: sbatch examples/train.sbatch recipe.yaml --tp 4 --sp --pp 2
# The recipe's model, data and `out` must be on a file system that all nodes share. Submitting the
# same line again resumes the run. For another size: sbatch --nodes=1 --gpus-per-node=4 ...
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
gpus=${SLURM_GPUS_PER_NODE##*:} # as asked for, without a type; --exclusive may grant more
srun --kill-on-bad-exit \
  torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$gpus" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
  -m inphase train "$@"
