"""Equal to ByzFL, ByzPy, krum and Flower where they define the same, and apart where the docs say.

`benchmarks/install_peers.sh` puts them in `.peers/`. A test whose peer is missing is skipped, but
fails where DDP_BYZ_REQUIRE_PEERS is set, as it is in CI.
"""

import importlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from ddp_byz import aggregate, make_attack, make_rule
from tests.rules.contract import assert_close, sample

N, F = 15, 3
X = torch.tensor(sample(N, 67))
EVEN = X[1:]
POINTS = torch.tensor([2.0, 4, 11, 14, 26, 27, 29])[:, None]


@pytest.fixture(autouse=True)
def peers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / ".peers")
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")


def load(path):
    module, _, name = path.rpartition(".")
    if not os.environ.get("DDP_BYZ_REQUIRE_PEERS"):
        pytest.importorskip(module, exc_type=ImportError)
    return getattr(importlib.import_module(module), name)


def byzfl(name, *arguments, **keys):
    """On a copy as an array, since ByzFL casts tensors to float32 and may write to its input."""
    return lambda x: torch.tensor(load(f"byzfl.{name}")(*arguments, **keys)(x.numpy().copy()))


def byzpy(path, *arguments, **keys):
    return lambda x: load(f"byzpy.aggregators.{path}")(*arguments, **keys).aggregate(list(x))


def byzpy_before_median(name, *arguments):
    def run(x):
        rows = load(f"byzpy.pre_aggregators.{name}")(*arguments).pre_aggregate(list(x))
        return torch.stack(rows).median(dim=0).values

    return run


def krum(path, f=F, **keys):
    return lambda x: load(f"krum.primitives.aggregators.{path}").aggregate(x, n=len(x), f=f, **keys)


def flower(name, f=F, **keys):
    def run(x):
        module = "flwr.server.strategy.aggregate"
        if name == "bulyan":
            keys["aggregation_rule"] = load(f"{module}.aggregate_krum")
        return load(f"{module}.aggregate_{name}")([([row], 1) for row in x.numpy()], f, **keys)[0]

    return run


def before_median(peer):
    return lambda x: peer(x).median(dim=0).values


SAME = {
    "mean": [byzfl("Average"), krum("average.Average")],
    "median": [
        byzfl("Median"),
        byzpy("coordinate_wise.CoordinateWiseMedian"),
        krum("median.Median"),
    ],
    "trimmed_mean": [
        byzfl("TrMean", F),
        byzpy("coordinate_wise.CoordinateWiseTrimmedMean", F),
        krum("trimmed_mean.TrimmedMean"),
    ],
    "meamed": [byzfl("Meamed", F), byzpy("coordinate_wise.MeanOfMedians", F)],
    # ByzFL and ByzPy sum one neighbour more, so their Krum at f + 1 is the paper's at f.
    "krum": [
        krum("krum.Krum"),
        flower("krum", to_keep=0),
        byzfl("Krum", F + 1),
        byzpy("geometric_wise.Krum", F + 1),
    ],
    "multi_krum": [krum("multikrum.MultiKrum", m=N - F), flower("krum", to_keep=N - F)],
    f"multi_krum:m={N - F - 1}": [
        byzfl("MultiKrum", F + 1),
        byzpy("geometric_wise.MultiKrum", F + 1, N - F - 1),
    ],
    "bulyan": [flower("bulyan", to_keep=0)],
    "medoid": [krum("medoid.Medoid")],
    "geometric_median": [
        byzfl("GeometricMedian", nu=1e-9, T=200),
        byzpy("geometric_wise.GeometricMedian", tol=1e-12),
        krum("geometric_median.GeometricMedian", tol=1e-12),
    ],
    "geometric_median:iterations=3,nu=0.1": [byzfl("GeometricMedian")],
    "cge": [byzpy("norm_wise.ComparativeGradientElimination", F)],
    "monna:trusted=2": [byzfl("MoNNA", F, 2), byzpy("geometric_wise.MoNNA", F, reference_index=2)],
    "aksel": [krum("aksel.Aksel")],
    "mda": [
        byzfl("MDA", F),
        byzpy("geometric_wise.MinimumDiameterAveraging", F),
        krum("brute.Brute"),
    ],
    "smea": [byzpy("geometric_wise.SMEA", F)],
    "caf": [byzpy("norm_wise.CAF", F, power_iters=2000)],
    "centered_clipping:tau=2": [
        byzfl("CenteredClipping", L=3, tau=2.0),
        byzpy("norm_wise.CenteredClipping", c_tau=2.0, M=3, init="zero"),
    ],
    "nnm+median": [before_median(byzfl("NNM", F)), byzpy_before_median("NearestNeighborMixing", F)],
    "arc+median": [before_median(byzfl("ARC", F)), byzpy_before_median("ARC", F)],
    "clip:radius=9+median": [
        before_median(byzfl("Clipping", 9.0)),
        byzpy_before_median("Clipping", 9.0),
    ],
}


@pytest.mark.parametrize(("spec", "peer"), [(spec, peer) for spec in SAME for peer in SAME[spec]])
def test_rules_equal_the_peers(spec, peer):
    for seed in range(3):
        x = torch.tensor(sample(N, 67, seed))
        assert_close(aggregate(x, spec, F).numpy(), np.asarray(peer(x)), 1e-6)


def test_centered_clipping_keeps_its_centre_as_byzfl_does():
    ours, theirs = (
        make_rule("centered_clipping:tau=2"),
        load("byzfl.CenteredClipping")(None, 3, 2.0),
    )
    for x in X, -X, 2 * X:
        assert_close(ours(x).numpy(), theirs(x.numpy()), 1e-12)


@pytest.mark.parametrize("peer", [byzfl("Krum", 1), byzpy("geometric_wise.Krum", 1)])
def test_one_more_neighbour_picks_another_row(peer):
    assert (aggregate(POINTS, "krum", 1).item(), peer(POINTS).item()) == (11, 14)


def test_byzpy_takes_the_lower_median_of_tensors():
    theirs = byzpy("coordinate_wise.CoordinateWiseMedian")(EVEN)
    assert torch.equal(theirs, EVEN.median(dim=0).values)
    assert_close(aggregate(EVEN, "median").numpy(), byzfl("Median")(EVEN).numpy(), 1e-15)


@pytest.mark.parametrize(
    ("spec", "peer"),
    [
        ("alie:z=-1.5", byzfl("ALittleIsEnough")),
        ("ipm", byzfl("InnerProductManipulation")),
        ("ipm:epsilon=1", byzfl("SignFlipping")),
        ("mimic:target=0", byzfl("Mimic")),
        ("ipm:epsilon=1", lambda x: load("byzpy.attacks.EmpireAttack")().apply(honest_grads=[*x])),
        (
            "ipm:epsilon=1",
            lambda x: load("krum.primitives.attacks.sign_flip.SignFlipAttack").generate(x, f=F)[0],
        ),
        (
            f"alie:z={1.5 * (1 - 1 / N) ** 0.5}",  # its deviation divides by the count
            lambda x: load("krum.primitives.attacks.alie.ALIEAttack").generate(x, f=F, z=1.5)[0],
        ),
    ],
)
def test_attacks_equal_the_peers(spec, peer):
    assert_close(make_attack(spec, F)(X)[0].numpy(), peer(X).numpy(), 1e-12)
