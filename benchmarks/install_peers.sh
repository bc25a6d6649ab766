#!/usr/bin/env bash
# Installs the libraries that the benchmarks compare with into .peers/, outside your environment.
set -euo pipefail
python=${PYTHON:-python}
# Without --no-deps they would bring their own torch. krum asks for a newer Python than it needs.
"$python" -m pip install --upgrade --no-deps --ignore-requires-python \
    --target "$(dirname "$0")/../.peers" byzfl==0.0.11 byzpy==0.1.4 krum==0.9.1
"$python" -m pip install cloudpickle scikit-learn seaborn
