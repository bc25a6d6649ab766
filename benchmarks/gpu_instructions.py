"""Estimates each GPU kernel's time on an RTX 4090 from its instructions. Nothing is run or timed.

Each kernel is compiled for sm_89, and its machine code counted along the path that finite rows
take. Every column but "a value" and "registers" is the time that one part of the card would need,
as a multiple of the floor, which is the time to move the kernel's rows once at the card's full
bandwidth. The estimate is the largest of them. It assumes that waits for memory are hidden, and
that a row that several threads read comes from a cache.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import gpu_compile
import harness
import numpy as np
import torch
import triton

from ddp_byz.kernels import Rows, gpu, rows_of
from ddp_byz.kernels.gpu.launching import Launch

CARD, BYTES_A_SECOND, CLOCK = "sm_89", 1008e9, 2.52e9
WIDTH, TARGET, TARGET_ROWS = 11_689_512, 1.5, 64
# For each part of a multiprocessor, the threads' instructions that it takes in a clock.
RATES = {"issue": 128, "logic": 64, "float64": 2, "loads": 32}
LOGIC = r"FMNMX|FSETP|FSEL|SEL|ISETP|IADD3|IABS|IMNMX|LOP3|PLOP3|LEA|SHF\b|PRMT|MOV|P2R|R2P"
PARTS = {
    "logic": re.compile(LOGIC),
    "float64": re.compile(r"D(ADD|MUL|FMA|SETP|MMA)|[FI]2[FI]\S*\.[FSU]64"),
    "loads": re.compile(r"LD[GSL]|ST[GSL]|SHFL"),
}
FLOAT32_LOAD = re.compile(r"LDG(STS)?\.E(?!\S*\.(64|128))")
TERMS_IN_DMMA = 8  # for each thread


class Instruction(NamedTuple):
    name: str
    is_conditional: bool
    jumps_to: int | None


class Kernel(NamedTuple):
    call: Callable[[Rows, int], Any]
    rows_written: int
    # The float32 values that its threads load for each column, repeats included.
    loads: Callable[[int, Launch], float]
    inner_trips: int = 1  # of a loop within its loop


def _out(count: int) -> torch.Tensor:
    return torch.empty(count, 1)


def _order(statistic: str, count: Callable[[int], int], mixed: bool = False) -> Callable:
    return lambda rows, n: gpu.order_mean(
        rows, np.ones((n, n)) if mixed else None, count(n), statistic, _out(1)
    )


def _gram_loads(n: int, launch: Launch) -> float:
    tiles, side = round(launch.grid[0] ** 0.5), launch.constants[-2]
    return side if tiles == 1 else tiles * (tiles + 1) * side


def _mixing_loads(n: int, launch: Launch) -> float:
    """Each row, one more that is masked, and each thread's copy of the weights."""
    return n + 1 + n * n * 32 * launch.warps / launch.constants[-1]


KERNELS = {
    "distance_table": Kernel(
        lambda rows, n: gpu.distance_table(rows),
        0,
        lambda n, launch: 8 * launch.grid[0] * launch.constants[0],
        gpu.reductions.RUNS.value,
    ),
    "gram (float64)": Kernel(lambda rows, n: gpu.gram(rows, None), 0, _gram_loads),
    "measure": Kernel(lambda rows, n: gpu.measure(rows), 0, lambda n, _: 2 * n),
    "combine": Kernel(
        lambda rows, n: gpu.combine(rows, np.ones((1, n)), _out(1)), 1, lambda n, _: n + -n % 4
    ),
    "moments": Kernel(lambda rows, n: gpu.moments(rows, _out(2)), 2, lambda n, _: n),
    "median": Kernel(_order("median", lambda n: 2 - n % 2), 1, lambda n, _: n),
    "trimmed mean": Kernel(_order("trimmed", lambda n: n - 4 * n // 11 * 2), 1, lambda n, _: n),
    "nearest mean": Kernel(_order("nearest", lambda n: n - 4 * n // 11), 1, lambda n, _: n),
    "mixed median": Kernel(_order("median", lambda n: 2 - n % 2, True), 1, _mixing_loads),
}


def disassembled(cubin: bytes) -> tuple[list[Instruction], int]:
    """The instructions, and the registers that a thread takes."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = []
    for guard, name, operands in re.findall(r"/\*[0-9a-f]{4,}\*/ +(@\S+ )?([\w.]+)(.*?);", text):
        jumps_to = int(operands.split()[-1], 16) // 16 if name.startswith("BRA") else None
        code.append(Instruction(name, bool(guard) or "," in operands, jumps_to))
    return code, int(re.findall(r"REG:(\d+)", text)[0])


def usual_path(code: list[Instruction]) -> list[int]:
    """The way to the end that loads the most values, and is then the shortest. Loops run once."""
    best: dict[int, tuple[int, int, int | None]] = {}  # from a place: -loads, length, next place
    for place in reversed(range(len(code))):
        name, is_conditional, jumps_to = code[place]
        goes_on = is_conditional or not name.startswith(("BRA", "EXIT", "RET"))
        ways = [to for to in (place + 1 if goes_on else None, jumps_to) if to in best]
        if jumps_to is not None and jumps_to < place and place + 1 in best:
            ways = [place + 1]
        to = min(ways, key=best.__getitem__, default=None)
        loads, length, _ = (0, 0, None) if to is None else best[to]
        best[place] = loads - bool(FLOAT32_LOAD.match(name)), length + 1, to
    path = [0]
    while (to := best[path[-1]][2]) is not None:
        path.append(to)
    return path


def counted(code: list[Instruction], loads: float, inner_trips: int) -> Counter:
    """What a thread runs, if its loops go round until it has loaded so many values."""
    path = usual_path(code)
    loops = [(to, end) for end in path if (to := code[end].jumps_to) is not None and to < end]
    depths = {place: sum(first <= place <= last for first, last in loops) for place in path}
    once, looped = Counter(), Counter()
    for place, depth in depths.items():
        name, counts = code[place].name, looped if depth else once
        times = inner_trips if depth > 1 else 1
        counts["issue"] += times
        counts["values"] += times * bool(FLOAT32_LOAD.match(name))
        for part, pattern in PARTS.items():
            counts[part] += times * bool(pattern.match(name)) * TERMS_IN_DMMA ** ("DMMA" in name)
    trips = (loads - once["values"]) / looped["values"] if looped["values"] else 0
    return Counter({part: once[part] + trips * looped[part] for part in RATES})


def estimate(name: str, n: int) -> harness.Row:
    kernel = KERNELS[name]
    rows = rows_of(torch.zeros(1, 1).expand(n, WIDTH))
    launch = gpu_compile.launches_of(lambda: kernel.call(rows, n), CARD)[0]
    code, registers = disassembled(gpu_compile.compiled(launch, rows.dtype, CARD).asm["cubin"])
    threads = launch.grid[0] * launch.grid[1] * 32 * launch.warps
    counts = counted(code, kernel.loads(n, launch) * WIDTH / threads, kernel.inner_trips)
    floor = 4 * (n + kernel.rows_written) * WIDTH / BYTES_A_SECOND
    clocks = floor * CLOCK * gpu_compile.MULTIPROCESSORS
    parts = {part: counts[part] * threads / rate / clocks for part, rate in RATES.items()}
    row = {"kernel": name, "n": n, "a value": counts["issue"] * threads / (n * WIDTH)}
    return row | parts | {"registers": registers, "estimate": max(1, *parts.values())}


def target_cell(row: harness.Row) -> str:
    if row["n"] > TARGET_ROWS or row["kernel"] not in ("distance_table", "measure"):
        return ""
    return harness.verdict({str(TARGET): row["estimate"] <= TARGET})


COLUMNS = {
    "kernel": (14, lambda row: row["kernel"]),
    "n": (3, lambda row: row["n"]),
    "a value": (7, lambda row: f"{row['a value']:.0f}"),
    "registers": (9, lambda row: row["registers"]),
    **{part: (7, lambda row, part=part: f"{row[part]:.2f}") for part in RATES},
    "estimate": (8, lambda row: f"{row['estimate']:.2f}"),
    "target": (11, target_cell),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", default=list(KERNELS), choices=list(KERNELS))
    parser.add_argument("--rows", nargs="+", type=int, default=[5, 11, 32, 64])
    args = parser.parse_args()
    print(f"ESTIMATES for an RTX 4090, float32, d = {WIDTH:,}; Triton {triton.__version__}\n")
    harness.print_table(COLUMNS, (estimate(name, n) for name in args.kernels for n in args.rows))


if __name__ == "__main__":
    main()
