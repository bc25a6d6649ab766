"""SMEA skips subsets by a bound, which must never cost it the best one."""

import itertools

import numpy as np
import pytest

from ddp_byz import aggregate
from ddp_byz.rules.base import scatter
from ddp_byz.rules.subsets import _floors, _subsets
from ddp_byz.updates.geometry import squared_distances
from tests import definitions

SPOILERS = {
    "alike in size": lambda x, rng: x,
    "on a lattice, with ties": lambda x, rng: x.round(),
    "copies of three rows": lambda x, rng: x[rng.integers(3, size=len(x))],
    "all equal": lambda x, rng: 0 * x,
    "two giants": lambda x, rng: x * np.where(np.arange(len(x)) < 2, 1e30, 1)[:, None],
    "of every size": lambda x, rng: x * 10.0 ** rng.integers(-3, 4, size=(len(x), 1)),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize(("n", "f", "d"), [(1, 0, 3), (3, 1, 1), (7, 2, 2), (9, 3, 200)])
def test_no_floor_is_above_its_eigenvalue(spoiler, n, f, d):
    rng, subsets = np.random.default_rng(n), _subsets(n, f)
    for _ in range(5):
        x = SPOILERS[spoiler](rng.normal(size=(max(n, 3), d)), rng)[:n]
        distances = squared_distances(x @ x.T)
        tops = [np.linalg.eigvalsh(scatter(distances[s][:, s]))[-1] for s in subsets]
        assert (_floors(distances, subsets, f + 1) <= np.multiply(tops, 1 + 1e-12)).all()


@pytest.mark.parametrize(("n", "f", "d"), [(11, 4, 3), (11, 4, 300), (30, 2, 50)])
def test_smea_finds_the_best_of_many_close_subsets(n, f, d):
    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=(n, d))
        np.testing.assert_allclose(aggregate(x, "smea", f), definitions.smea(x, f), atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_smea_gives_a_tie_to_the_first_rows(seed):
    """In one column of whole numbers, variances can be compared exactly."""
    x = np.random.default_rng(seed).integers(-2, 3, size=12)
    best = min(itertools.combinations(x, 9), key=lambda v: 9 * np.dot(v, v) - sum(v) ** 2)
    assert aggregate(x[:, None] * 1.0, "smea", 3)[0] == pytest.approx(np.mean(best))
