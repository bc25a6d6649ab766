"""What the benchmarks share: their flags, a clock, a check, and the table, JSON and plot."""

import argparse
import gc
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import ddp_byz

Row = dict[str, Any]
Columns = dict[str, tuple[int, Callable[[Row], Any]]]  # heading: (width, the cell of a row)

PEERS = Path(os.environ.get("DDP_BYZ_PEERS", Path(__file__).resolve().parents[1] / ".peers"))
sys.path.append(str(PEERS))


def flags(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--threads", type=int, help="CPU threads for each process")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--redraw", action="store_true", help="only show the JSON in --out again")
    return parser


def report(
    name: str, args: argparse.Namespace, rows: Iterator[Row], columns: Columns, plot: Callable
) -> None:
    """Print and save each row as it is measured. Ends with status 1 if any results disagreed."""
    path = args.out / f"{name}_{args.device}.json"
    if args.redraw:
        record = json.loads(path.read_text())
        rows = iter(record["rows"])
    else:
        use_threads(args.threads)
        args.out.mkdir(parents=True, exist_ok=True)
        record = {"command": " ".join(sys.argv), **machine(args.device)}
    record["rows"] = []
    print(f"{name} on {record['hardware']}; torch {record['versions']['torch']}\n")

    def saved() -> Iterator[Row]:
        for row in rows:
            record["rows"].append(row)
            if not args.redraw:
                path.with_suffix(".part").write_text(json.dumps(record, indent=1))
                path.with_suffix(".part").replace(path)
            yield row

    print_table(columns, saved())
    figure = plot(record["rows"])
    figure.supxlabel(record["hardware"], fontsize=8, color="gray")
    figure.savefig(path.with_suffix(".png"), dpi=150)
    print(f"\nWrote {path} and {path.with_suffix('.png')}")
    if disagreements := [text for row in record["rows"] for text in row.get("disagreements", [])]:
        sys.exit("\n".join(["These results disagree:", *disagreements]))


def print_table(columns: Columns, rows: Iterator[Row]) -> None:
    print(_line(columns, columns))
    print(_line(columns, ["-" * width for width, _ in columns.values()]))
    for row in rows:
        print(_line(columns, [cell(row) for _, cell in columns.values()]), flush=True)


def _line(columns: Columns, cells: Any) -> str:
    widths = [width for width, _ in columns.values()]
    return "| " + " | ".join(f"{c!s:<{w}}" for c, w in zip(cells, widths, strict=True)) + " |"


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else _figures(1000 * seconds)


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{_figures(ratio)}x"


def _figures(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def verdict(targets: dict[str, bool]) -> str:
    return "; ".join(f"{text}: {'met' if met else 'MISSED'}" for text, met in targets.items())


def machine(device: str) -> Row:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.processor()
    hardware = f"{cpu}, {torch.get_num_threads()} of {os.cpu_count()} threads"
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()} ({hardware})"
    versions = {"python": platform.python_version(), "ddp_byz": ddp_byz.__version__}
    for package in ("torch", "numpy", "numba", "triton", "byzfl", "byzpy", "krum"):
        found = metadata.distributions(name=package)
        versions[package] = next((distribution.version for distribution in found), None)
    return {"hardware": hardware, "device": device, "versions": versions}


def use_threads(threads: int | None) -> None:
    """Also for the processes that this one starts."""
    if threads:
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)


def clock(device: str) -> float:
    """The time at which the device has finished all that it was given."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(call: Callable, given: Any, device: str) -> tuple[float, Any]:
    start = clock(device)
    result = call(given)
    return clock(device) - start, result


def median_seconds(
    call: Callable, give: Callable, device: str, budget: float, fewest: int = 1
) -> float:
    """Time `call(give())` for `budget` seconds, with `give` off the clock. Warm it up first."""
    samples, end = [], time.perf_counter() + budget
    while len(samples) < fewest or time.perf_counter() < end:
        samples.append(timed(call, give(), device)[0])
    return statistics.median(samples)


def relative_error(result: Any, expected: torch.Tensor) -> float:
    result = torch.as_tensor(result).to(expected.device, torch.float32)
    if result.shape != expected.shape:
        raise ValueError(f"Expected the shape {expected.shape}, not {result.shape}.")
    if torch.equal(result, expected := expected.float()):  # also where both are infinite
        return 0.0
    return float((result - expected).norm() / expected.norm())


def release(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()


def failure(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:100]}"


def python(ranks: int = 1) -> list[str]:
    """The start of a command that runs in one process, or under torchrun."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(torchrun if ranks > 1 else [])]


def train_command(settings: Row, out: Path, ranks: int) -> list[str]:
    options = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    return [*python(ranks), "-m", "ddp_byz.train", *options, f"--out={out}"]


def run_quietly(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
