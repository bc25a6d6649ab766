"""The command itself, under torchrun. Two torchruns on the loopback address are two machines."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.runs.faults import MODEL, SCHEDULE, TIMEOUT, fault, faults
from tests.training.toys import flags, metrics_in, model_in, train

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_MACHINE = [*TORCHRUN, "--standalone", "--nproc_per_node=2"]
TRAIN = ["-m", "ddp_byz.train"]
MULTI_NODE = str(Path(__file__).parents[2] / "launch/multi_node.sh")


@pytest.fixture
def start(tmp_path):
    """Starts a command in the test's folder. What a failed test leaves running is killed."""
    jobs = []

    def start(*command, output=subprocess.PIPE, **variables):
        variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "DDP_BYZ_ENV": sys.prefix}
        pipes = {"stdout": output, "stderr": subprocess.STDOUT, "text": True}
        jobs.append(psutil.Popen(command, cwd=tmp_path, env=os.environ | variables, **pipes))
        return jobs[-1]

    yield start
    for job in jobs:
        for process in [*job.children(), job] if job.poll() is None else []:
            process.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def root_cause(output):
    """The end of torchrun's report."""
    return output.rpartition("Root Cause")[2].rstrip("=\n ")


def test_a_broken_bound_gives_one_message_and_no_folder(start, tmp_path):
    job = start(*ONE_MACHINE, *TRAIN, "--gar", "krum", "--workers", "10")
    output = job.communicate(timeout=120)[0]
    assert job.returncode != 0 and not list(tmp_path.iterdir())
    said = [line for line in output.splitlines() if "needs n >= 11 rows, but there are 10" in line]
    assert len(said) == 2 and "traceback" in said[1]  # once by us, once in torchrun's report
    assert "ddp_byz/rules" not in output


def test_the_error_of_a_users_model_on_one_rank_is_the_last_thing_shown(start, tmp_path):
    job = start(
        *ONE_MACHINE, *TRAIN, *flags(model=MODEL), **fault("raise", tmp_path, "training", rank=1)
    )
    output = job.communicate(timeout=120)[0]
    assert job.returncode != 0 and "gloo/transport" not in output
    assert "Rank 1 failed" in root_cause(output) and "in forward" in root_cause(output)
    assert root_cause(output).endswith("ZeroDivisionError: the user's own mistake")


def test_a_rank_killed_on_one_of_two_machines_rejoins(start, tmp_path):
    """Only one machine counts the restart after the first kill, and both count the second."""
    settings = {"schedule": SCHEDULE, "checkpoint_every": 5}
    command = MULTI_NODE, "2", f"127.0.0.1:{free_port()}", *flags(**settings)
    variables = faults(tmp_path, ("SIGKILL", "import", 1), ("SIGKILL", 8, 1))
    variables |= {"NPROC": "1", "PET_MAX_RESTARTS": "2"}
    jobs = [start(*command, **variables) for _ in range(2)]
    output = "".join(job.communicate(timeout=240)[0] for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0], output
    assert "2 ranks over gloo on CPU" in output and "Resuming after step 5" in output
    (folder,) = (tmp_path / "runs").iterdir()
    train(tmp_path / "whole", **settings)
    assert torch.equal(model_in(folder), model_in(tmp_path / "whole"))
    assert metrics_in(folder) == metrics_in(tmp_path / "whole")


def output_of_failed(job):
    """The job must have ended by itself. torchrun kills ranks that outlast SIGTERM by 30 s."""
    output = job.communicate(timeout=120)[0]
    assert job.returncode != 0 and "forcefully exiting" not in output, output
    return output


def test_a_rank_that_never_joins_ends_the_job(start, tmp_path):
    job = start(
        *ONE_MACHINE, *TRAIN, *flags(model=MODEL, timeout=1), **fault("hang", tmp_path, "import")
    )
    assert "Rank 1 waited 1 s (--timeout) for a rank that is silent" in output_of_failed(job)


def test_a_hung_rank_ends_the_job_but_a_long_step_does_not(start, tmp_path):
    planned = faults(tmp_path, ("dawdle", 4, 0), ("dawdle", 4, 1), ("hang", 8, 0))
    job = start(
        *ONE_MACHINE, *TRAIN, *flags(schedule=SCHEDULE, timeout=TIMEOUT, out="run"), **planned
    )
    output = output_of_failed(job)
    assert "Rank 1 lost touch with another rank: Timed out" in output
    assert "Rank 0 was still busy when the job failed" in output
    assert metrics_in(tmp_path / "run")[-1]["step"] == 7


def test_a_blocked_rank_does_not_outlive_its_dead_peer(start, tmp_path):
    """Under NCCL, the death of a peer raises no error in a rank that waits for its stream."""
    planned = faults(tmp_path, ("hang", 8, 0), ("SIGKILL", 8, 1))
    job = start(*ONE_MACHINE, *TRAIN, *flags(schedule=SCHEDULE, timeout=TIMEOUT), **planned)
    output = output_of_failed(job)
    assert f"Rank 0 waited {TIMEOUT} s (--timeout)" in output and "SIGKILL" in root_cause(output)


ENDLESS = flags(steps=10**6, checkpoint_every=10**6, out="run")


def wait_for_steps(folder):
    lines = folder / "metrics.jsonl"
    wait_until(lambda: lines.exists() and lines.stat().st_size)


def assert_saved_at_last_step(folder):
    saved = torch.load(folder / "checkpoint.pt", weights_only=True)["progress"]["step"]
    assert metrics_in(folder)[-1]["step"] == saved


def test_ranks_save_and_stop_when_torchrun_is_killed(start, tmp_path):
    job = start(*ONE_MACHINE, *TRAIN, *ENDLESS)
    wait_for_steps(tmp_path / "run")
    job.send_signal(signal.SIGKILL)
    assert job.communicate(timeout=60)[0].count("Saved after step") == 1
    assert_saved_at_last_step(tmp_path / "run")


def test_ranks_save_when_their_terminal_closes(start, tmp_path):
    """The job gets SIGHUP, and whatever it writes to the terminal from then on fails."""
    window, terminal = os.openpty()
    job = start(*ONE_MACHINE, *TRAIN, *ENDLESS, output=terminal)
    wait_for_steps(tmp_path / "run")
    ranks = job.children()
    os.close(terminal)
    os.close(window)
    job.send_signal(signal.SIGHUP)
    assert not psutil.wait_procs([job, *ranks], timeout=60)[1]
    assert_saved_at_last_step(tmp_path / "run")
