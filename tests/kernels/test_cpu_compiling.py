"""The CPU kernels in fresh processes, whose cache or processor is not as it should be."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ddp_byz

SQUARED_NORMS = """
import numpy as np, torch
from ddp_byz.kernels import cpu, rows_of
for dtype in torch.float32, torch.float64:
    print(cpu.measure(rows_of(torch.full((1, 4), 3, dtype=dtype)))[0, 0])
print(sum(cpu.reductions.measure.stats.cache_hits.values()))
"""
EVERY_FLOAT16 = """
import numpy as np, torch
from ddp_byz.kernels import cpu, rows_of
x = torch.arange(2**16).short().view(torch.float16)[None]
for factor in 1 + 2**-11, 0.5, 1.5, 2**-12, -3.0:
    cpu.combine(rows_of(x), np.array([[factor]]), out := torch.empty_like(x))
    torch.testing.assert_close(out, (x.float() * factor).half(), rtol=0, atol=0, equal_nan=True)
"""


def output(code, folder, **settings):
    command, environment = [sys.executable, "-c", code], os.environ | settings
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.split()


def test_damaged_or_outdated_machine_code_is_compiled_again(tmp_path):
    skipped = shutil.ignore_patterns("__pycache__", "*.gz")
    package = shutil.copytree(Path(ddp_byz.__file__).parent, tmp_path / "ddp_byz", ignore=skipped)

    def squared_norms_and_cache_hits():
        return output(SQUARED_NORMS, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))

    assert squared_norms_and_cache_hits() == ["36.0", "36.0", "0"]
    cut, zeroed = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
    cut.write_bytes(cut.read_bytes()[:1000])
    zeroed.write_bytes(zeroed.read_bytes()[:1000] + bytes(4096) + zeroed.read_bytes()[5096:])
    assert squared_norms_and_cache_hits() == ["36.0", "36.0", "0"]
    assert squared_norms_and_cache_hits() == ["36.0", "36.0", "2"]
    vectors = package / "kernels" / "cpu" / "vectors.py"
    vectors.write_text(vectors.read_text().replace("builder.fmul(a, b", "builder.fadd(a, b"))
    assert squared_norms_and_cache_hits() == ["24.0", "24.0", "0"]


def test_float16_on_a_processor_that_cannot_convert_it():
    output(EVERY_FLOAT16, Path(ddp_byz.__file__).parents[1], NUMBA_CPU_NAME="generic")
