# Sourced by the other scripts. `use_environment [EXTRA]` puts a Python environment that holds
# ddp_byz first on PATH: the one named by DDP_BYZ_ENV, as it is, or else the checkout's own .venv.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local environment=${DDP_BYZ_ENV:-$root/.venv}
    if [[ -z ${DDP_BYZ_ENV:-} ]]; then
        install_environment "$environment" "${1:-}" >&2
    elif [[ ! -x $environment/bin/torchrun ]]; then
        echo "$environment/bin/torchrun is missing. Install ddp_byz there, or unset DDP_BYZ_ENV." >&2
        exit 2
    fi
    PATH=$(cd "$environment/bin" && pwd):$PATH
}

# A subshell, so that the lock ends with it.
install_environment() (
    environment=$1 target=$root${2:+[$2]} stamp=$1/installed${2:+-$2}
    wanted=$(echo "$target" && cat "$root/setup.cfg")
    is_installed() { [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; }
    is_installed && exit

    # Jobs that start together take turns. macOS has no flock.
    mkdir -p "$root/build"
    exec 9>>"$root/build/environment.lock"
    if command -v flock >/dev/null; then flock 9; fi
    is_installed && exit

    # The mark tells our own interrupted work, which is started anew, from a user's environment.
    if [[ -f $environment/half-made ]]; then rm -rf "$environment"; fi
    if [[ ! -x $environment/bin/python ]]; then
        if [[ ! -e $environment ]]; then mkdir "$environment" && touch "$environment/half-made"; fi
        "${PYTHON:-python3}" -m venv "$environment"
    fi
    echo "Installing ddp_byz into $environment. With PyTorch, that takes several minutes."
    "$environment/bin/python" -m pip install --quiet --editable "$target"
    rm -f "$environment/half-made"
    echo "$wanted" >"$stamp"
)
