#!/usr/bin/env bash
# One job on several machines, with NPROC (4) ranks on each. Run the same line on every one of them;
# they meet at HOST, which is one of the machines.
#   launch/multi_node.sh 2 node1:29400 --gar krum --attack seesaw --out /shared/runs/seesaw
set -euo pipefail
if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ || $2 == -* ]]; then
    echo "Usage: $0 MACHINES HOST[:PORT] [training flags]" >&2
    exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
use_environment

exec torchrun --nnodes="$1" --nproc_per_node="${NPROC:-4}" \
    --rdzv_backend=c10d --rdzv_endpoint="$2" --rdzv_id="${JOB_ID:-ddp_byz}" \
    -m ddp_byz.train "${@:3}"
