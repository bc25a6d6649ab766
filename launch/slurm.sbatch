#!/usr/bin/env bash
# One job on a Slurm cluster, with a rank for each GPU, or NPROC ranks a node (4 without GPUs).
# Submit it from the checkout, or set DDP_BYZ_ROOT to the checkout.
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sbatch --gar krum --attack seesaw
#SBATCH --job-name=ddp_byz
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# Slurm runs a copy of this file, so its own path does not lead to the checkout.
source "${DDP_BYZ_ROOT:-$SLURM_SUBMIT_DIR}/launch/environment.sh"
use_environment # here, so that the nodes do not all install at once

export NPROC=${NPROC:-${SLURM_GPUS_ON_NODE:-4}} JOB_ID=$SLURM_JOB_ID
flags=(--out "runs/slurm-$SLURM_JOB_ID" "$@")
if ((${SLURM_RESTART_COUNT:-0} > 0)); then flags+=(--resume); fi

# This script runs on the job's first node. Jobs that share it get different ports.
meeting=$(hostname):$((20000 + SLURM_JOB_ID % 10000))
exec srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "$root/launch/multi_node.sh" "$SLURM_JOB_NUM_NODES" "$meeting" "${flags[@]}"
