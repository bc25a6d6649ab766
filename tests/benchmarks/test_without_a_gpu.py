"""The benchmarks that count what the GPU's path does, with no GPU."""

import importlib
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("card", ["sm_89", "sm_90"])
@pytest.mark.parametrize(
    ("name", "launches", "waits"),
    [
        ("median", (1, 0), 0),
        ("krum", (2, 1), 1),
        ("geometric_median", (2, 1), 1),
        ("nnm+trimmed_mean", (2, 1), 1),
        ("nnm+krum", (2, 1), 1),
    ],
)
def test_launches_and_waits_of_a_rule(load, name, launches, waits, card):
    row = load("host_work").measure(load("cases").Case.of(name, 11), card, repeats=1)
    assert (row["ours"], row["torch's"], row["waits"]) == (*launches, waits)


def test_instructions_are_counted_along_the_usual_path(load):
    counting = load("gpu_instructions")
    program = [
        ("MOV", False, None),
        ("LDG.E", False, None),  # a loop, of three rounds
        ("BRA", True, 4),
        ("DFMA", False, None),  # a rare branch
        ("DADD", False, None),
        ("BRA", True, 1),
        ("EXIT", False, None),
    ]
    code = [counting.Instruction(*fields) for fields in program]
    counts = counting.counted(code, loads=3, inner_trips=1)
    assert counts == {"issue": 14, "logic": 1, "float64": 3, "loads": 3}


def test_the_distance_table_needs_no_more_arithmetic_than_an_rtx_4090_has(load):
    row = load("gpu_instructions").estimate("distance_table", 64)
    assert row["a value"] > 63  # a subtraction and a product for each of the pairs
    assert row["estimate"] <= 1.5
