import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from ddp_byz.errors import InputError
from ddp_byz.runs.loop import run
from ddp_byz.studies.grid import read_grid
from ddp_byz.studies.results import read_runs
from ddp_byz.studies.sweeping import survey, sweep

TINY = """
dataset: study_parts.blobs
model: logistic
lr: 0.1
steps: 20
device: cpu
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)

    def write(grid):
        path = tmp_path / "grid.yaml"
        path.write_text(f"{TINY}grid: {grid}")
        return path

    return write


def test_failures_spare_the_rest_and_a_second_sweep_runs_what_is_new(write, tmp_path, capsys):
    out = tmp_path / "out"
    broken = "{model: [study_parts.raises, study_parts.dies]}"
    cells = read_grid(write(f"[{broken}, {{gar: [mean, bulyan, krum], attack: ipm}}]"))
    assert sweep(cells, out, jobs=1) == cells[:2]
    runs = read_runs(out)
    assert [r.status for r in runs] == [
        "failed",
        "failed",
        "finished",
        "not applicable",
        "finished",
    ]
    assert "no such layer" in runs[0].cause
    assert "process died: Killed" in runs[1].cause
    assert "1 failed: The run's process died" in capsys.readouterr().err
    assert not [*out.rglob("checkpoint.pt"), *out.rglob("events.*")]

    # The second run of a process is what it would have been alone.
    alone = run(cells[4].config, tmp_path / "alone", quiet=True)
    assert runs[4].summary["loss"] == alone["loss"]
    assert runs[4].summary["accuracy"] > 0.9

    summary = cells[2].folder(out) / "summary.json"
    written = summary.stat().st_mtime_ns
    grown = read_grid(write("{gar: [mean, median], attack: ipm}"))
    assert sweep(grown, out, keep=True) == []
    assert "1 to run, 1 done" in capsys.readouterr().out
    assert summary.stat().st_mtime_ns == written
    assert [path.parent for path in out.rglob("checkpoint.pt")] == [grown[1].folder(out)]
    assert [r.config.gar for r in read_runs(out)] == ["mean", "median"]


def test_ctrl_c_saves_and_the_next_sweep_resumes(write, tmp_path):
    out, path = tmp_path / "out", write("{steps: 1500, log_every: 1, checkpoint_every: 10000}")
    [cell] = read_grid(path)
    metrics = cell.folder(out) / "metrics.jsonl"
    command = [sys.executable, "-m", "ddp_byz.sweep", path, "--out", out]
    # Tests that were started in the background pass on an ignored SIGINT, unlike a terminal.
    heed = {"process_group": 0, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **heed) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=90)
    assert (process.returncode, errors) == (
        130,
        "Stopped with 1 to run. The same command goes on.\n",
    )
    assert (cell.folder(out) / "checkpoint.pt").exists()
    assert [r.status for r in read_runs(out)] == ["unfinished"]

    assert sweep([cell], out) == []
    steps = [json.loads(line)["step"] for line in metrics.read_text().splitlines()]
    assert steps == list(range(1, 1501))


def test_a_cluster_job_runs_its_share_and_reports_its_failures(write, tmp_path):
    out, cells = tmp_path / "out", read_grid(write("{model: [study_parts.raises, logistic]}"))
    assert sweep(cells, out, jobs=1, cluster="local", resources={"timeout_min": 5}) == cells[:1]
    assert [r.status for r in read_runs(out)] == ["failed", "finished"]


def test_each_calibration_is_made_first_and_then_seeds_go_in_order(write, tmp_path):
    path = write("{mode: hierarchical, defense: [none, drop, belief], seed: [1, 0]}")
    order = [(cell.config.defense, cell.config.seed) for cell in survey(read_grid(path), tmp_path)]
    assert order == [
        ("drop", 0),
        ("drop", 1),
        ("none", 0),
        ("belief", 0),
        ("none", 1),
        ("belief", 1),
    ]


def test_bad_requests_are_refused_before_anything_runs(write, tmp_path):
    out, cells = tmp_path / "out", read_grid(write("{seed: [0]}"))
    with pytest.raises(InputError, match="Parameter 'gpus'"):
        sweep(cells, out, cluster="local", resources={"gpus": 1})
    with pytest.raises(InputError, match="Add --cluster"):
        sweep(cells, out, resources={"gpus_per_node": 1})
    with pytest.raises(InputError, match="--jobs must be at least 1"):
        sweep(cells, out, jobs=0)
    with pytest.raises(InputError, match="Cannot write in --out"):
        sweep(cells, tmp_path / "grid.yaml")
    with filelock.FileLock(out / "sweep.lock"), pytest.raises(InputError, match="Another sweep"):
        sweep(cells, out)
    assert not (out / "runs").exists()
