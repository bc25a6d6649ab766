#!/usr/bin/env bash
# Checks ddp_byz on this machine's GPUs in under 8 minutes, once it is installed, and prints a table.
#   launch/gpu_check.sh                # over NCCL if there are several GPUs
#   launch/gpu_check.sh --device cpu   # a rehearsal at small sizes
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
use_environment dev

exec python "$root/launch/gpu_check.py" "$@"
