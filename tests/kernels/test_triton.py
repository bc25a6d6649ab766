"""The GPU back end in fresh processes: interpreted, compiled with no GPU, and unable to start."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

WITHOUT_KERNELS = """
import warnings, torch
from ddp_byz import kernels
from tests.kernels.kernel_checks import CHECKS
warnings.simplefilter("always")
device = "cuda" if torch.cuda.is_available() else "cpu"
for check in CHECKS:
    check(kernels.backend("cuda"), 5, 70, torch.float32, device)
"""


def python(*arguments, **settings):
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | settings
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def test_every_kernel_equals_numpy_in_the_interpreter():
    is_old = pytest.importorskip("triton").__version__.startswith("3.6")
    if is_old and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter cannot run any loop under NumPy 2.4")
    python("-m", "tests.kernels.kernel_checks", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def test_every_program_compiles():
    """For one card. With no flags, the same command tries all cards, dtypes and shapes."""
    pytest.importorskip("triton")
    flags = "--cards sm_89 --dtypes bfloat16 --rows 3 130"
    built = python("benchmarks/gpu_compile.py", *flags.split()).stdout.partition(" of ")[2]
    orders = "order_mean_by_network, order_mean_by_selection"
    assert built.strip() == f"combine, distance_table, gram, measure, moments, {orders}"


@pytest.mark.parametrize("missing", ["triton", "compiler"])
def test_plain_torch_serves_where_triton_cannot_and_says_so_once(missing, tmp_path):
    """On a machine with no GPU, Triton misses its driver before it looks for a compiler."""
    hidden = "import sys; sys.modules['triton'] = None" if missing == "triton" else ""
    settings = {"CC": str(tmp_path / "cc"), "TRITON_CACHE_DIR": str(tmp_path)}
    said = python("-c", hidden + WITHOUT_KERNELS, **settings).stderr
    assert said.count("ddp_byz uses plain torch on the GPU") == 1
