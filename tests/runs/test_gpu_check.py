"""The parts of launch/gpu_check.sh that a rehearsal in which all goes well does not reach."""

import importlib.util
import re
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
spec = importlib.util.spec_from_file_location("gpu_check", ROOT / "launch/gpu_check.py")
gpu_check = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_check)


@pytest.mark.parametrize(
    ("code", "seconds", "message"),
    [
        ("1 / 0", 60, "exit status 1: ZeroDivisionError"),
        ("import time; time.sleep(600)", 1.4, "out of time"),
        ("pass", 0, "not run: out of time"),
    ],
)
def test_a_command_that_fails_or_hangs_fails_its_check(code, seconds, message, tmp_path):
    checks = gpu_check.Checks("cpu", tmp_path)
    checks.deadline = time.monotonic() + seconds
    with pytest.raises(gpu_check.CheckFailed, match=message):
        checks.python("check", "-c", code)


@pytest.mark.parametrize("name", gpu_check.TESTS)
def test_the_tests_that_it_names_exist(name):
    folders, words = gpu_check.TESTS[name]
    files = [file for folder in folders.split() for file in (ROOT / folder).glob("test_*.py")]
    on_devices = re.findall(r"def (test_\w+)\([^)]*device", "".join(map(Path.read_text, files)))
    for word in words.split(" or "):
        assert any(word in test for test in on_devices), word
