#!/usr/bin/env bash
# The seesaw attack against Krum on NPROC (4) ranks of this machine. Flags are passed on, and win.
#   launch/train.sh --gar hc_krum --steps 100
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
use_environment

exec torchrun --standalone --nproc_per_node="${NPROC:-4}" \
    -m ddp_byz.train --gar krum --attack seesaw "$@"
