"""The command itself, under torchrun."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import torch

from tests.training import toys
from tests.training.toys import flags, metrics_in, model_in, train

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
INTERRUPTED = f"{toys.__name__}.Interrupted"


def start(arguments, folder, *options, fault=""):
    command = [*TORCHRUN, *options, "-m", "ddp_byz.train", *arguments]
    settings = {
        "FAULT": fault and f"{fault} {folder / 'sent'}",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=os.environ | settings, **pipes)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_broken_bound_gives_one_message_and_no_folder(tmp_path):
    job = start(["--gar", "krum", "--workers", "10"], tmp_path)
    output = job.communicate(timeout=120)[0]
    assert job.returncode != 0 and not list(tmp_path.iterdir())
    said = [line for line in output.splitlines() if "needs n >= 11 rows, but there are 10" in line]
    assert len(said) == 2 and "traceback" in said[1]  # once by us, once in torchrun's report
    assert "ddp_byz/rules" not in output


def test_a_killed_rank_goes_on_from_the_checkpoint_by_itself(tmp_path):
    job = start(
        flags(gar=INTERRUPTED, checkpoint_every=5), tmp_path, "--max-restarts=1", fault="SIGKILL"
    )
    output = job.communicate(timeout=240)[0]
    assert job.returncode == 0, output
    assert "2 ranks over gloo on CPU" in output and "Resuming after step 5" in output
    (folder,) = (tmp_path / "runs").iterdir()
    train(tmp_path / "whole", gar=INTERRUPTED)
    assert torch.equal(model_in(folder), model_in(tmp_path / "whole"))
    assert metrics_in(folder) == metrics_in(tmp_path / "whole")


def test_a_hung_rank_ends_the_job(tmp_path):
    job = start(flags(gar=INTERRUPTED, timeout=8), tmp_path, fault="SIGSTOP")
    wait_until((tmp_path / "sent").exists)
    ranks = psutil.Process(job.pid).children()
    wait_until(lambda: len(psutil.Process(job.pid).children()) < len(ranks))
    for rank in psutil.Process(job.pid).children():  # torchrun would, 30 s later
        rank.kill()
    assert "Timed out" in job.communicate(timeout=60)[0] and job.returncode != 0


def test_ranks_save_and_stop_when_torchrun_is_killed(tmp_path):
    job = start(flags(steps=10**6, checkpoint_every=10**6, out="run"), tmp_path)
    lines = tmp_path / "run/metrics.jsonl"
    wait_until(lambda: lines.exists() and lines.stat().st_size)
    job.send_signal(signal.SIGKILL)
    assert job.communicate(timeout=60)[0].count("Saved after step") == 1
    saved = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)["progress"]["step"]
    assert json.loads(lines.read_text().splitlines()[-1])["step"] == saved
