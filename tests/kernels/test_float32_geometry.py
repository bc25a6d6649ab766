"""Rows long enough for the table of float32 distances, against the same rows in float64."""

import numpy as np
import pytest
import torch

from ddp_byz import Updates, kernels
from ddp_byz.kernels import reference, rows_of
from ddp_byz.updates.geometry import Geometry, NonFinite
from tests import definitions
from tests.rules.contract import CHAINS, run, sample, tolerated
from tests.rules.costs import passes

N, D, F = 13, 4999, 3


def with_attackers(forge):
    return lambda x: np.concatenate([x[:-F], forge(x[-F:])])


HARD = {
    "plain": lambda x: x,
    "weights": lambda x: 100 + 0.001 * x,
    "signs": lambda x: np.sign(x) * np.linspace(0.11, 0.37, N)[:, None],
    "on a line": lambda x: np.geomspace(0.1, 3, N)[:, None] * np.ones(D),
    "copies": with_attackers(lambda x: x[[0] * F]),
    "seesaw": with_attackers(lambda x: x.mean(0) + 1e-5 * x),
    "zeros": with_attackers(lambda x: 0 * x),
    **{f"attackers times {k:g}": with_attackers(lambda x, k=k: k * x) for k in (1e-30, 20, 1e6)},
    **{f"attackers times {k:g}": with_attackers(lambda x, k=k: k * x) for k in (1e15, 1e37)},
    **{f"all times {k:g}": lambda x, k=k: k * x for k in (1e-25, 1e-6, 1e6, 1e25)},
    "all equal": lambda x: x[[0] * N],
}
NEIGHBOURS = (sample(N, N).argsort() < N - F) / (N - F)
SUMS = {
    "stored": np.eye(N),
    "neighbours": NEIGHBOURS,
    "centred": np.eye(N) - 1 / N,
    "scaled": np.diag(np.geomspace(1e-6, 1, N)),
    "cancelling": np.eye(N) - np.roll(np.eye(N), 1, axis=1),
}


def hard(name):
    return HARD[name](sample(N, D)).astype(np.float32).astype(np.float64)


def rows(x, device="cpu", dtype=torch.float32):
    return Updates.of([torch.tensor(x, dtype=dtype, device=device)])


@pytest.mark.parametrize("name", HARD)
def test_distances_are_right_to_a_millionth_of_themselves(name, device_name):
    x = hard(name)
    updates = rows(x, device_name)
    # Only in the table are a minority's tiny distances so precise.
    room = 1e-7 * np.linalg.norm(x[0]) if name == "seesaw" and device_name == "cuda" else 0
    np.testing.assert_allclose(updates.distances(), definitions.distances(x), 1e-6, room)
    np.testing.assert_allclose(updates.norms(), np.linalg.norm(x, axis=1), 1e-6)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("sums", SUMS)
def test_measures_of_sums_are_those_of_float64(name, sums, device_name):
    x = hard(name)

    def measured(measure):
        both = rows(x, device_name), rows(x, dtype=torch.float64)
        return (measure(each if sums == "stored" else SUMS[sums] @ each) for each in both)

    # What float64's own rounding leaves in doubt, where sums cancel.
    doubt = 1e-7 * np.abs(SUMS[sums]) @ np.linalg.norm(x - (name == "weights") * 100, axis=1)
    got, right = measured(Updates.norms)
    assert (abs(got - right) <= 1e-6 * right + doubt).all()
    got, right = measured(Updates.distances)
    assert (abs(got - right) <= 1e-6 * right + doubt + doubt[:, None]).all()
    for about in None, 1:
        got, right = measured(lambda each, about=about: each.inner_products(about))
        lengths = np.sqrt(abs(right.diagonal()))
        unsure = doubt if about is None else doubt + doubt[about]
        room = 2e-6 * np.outer(lengths, lengths) + np.outer(unsure, unsure)
        assert (abs(got - right) <= room).all()


@pytest.mark.parametrize("name", ["plain", "weights", "copies", "seesaw", "attackers times 1e+06"])
def test_rules_give_what_they_give_in_float64(name):
    x = hard(name)
    spread = np.linalg.norm(x[0] - x[1])
    for spec in CHAINS:
        f = tolerated(spec, N, F)
        got, right = run(spec, x, f), run(spec, x, f, dtype=torch.float64)
        if "meamed" not in spec and spec != "bulyan":  # whose choice in a column is not continuous
            assert np.linalg.norm(got - right) < 1e-5 * spread + 2e-7 * np.linalg.norm(right), spec


def like_gradients():
    """Rows of about one size, with a little in common."""
    noise = np.random.default_rng(0).normal(size=(N + 1, D))
    return (noise[0] / 2 + noise[1:]).astype(np.float32).astype(np.float64)


@pytest.mark.parametrize("name", ["plain", "copies", "all times 1e-06"])
def test_usual_measures_share_one_pass_in_float32(name):
    updates = rows(HARD[name](like_gradients()))
    with passes() as calls:
        nearest = updates.distances().argsort().argsort() < N - F
        updates.norms(), updates.inner_products(about=0)
        updates.distances_to(updates.mean()), updates.cosines(updates.mean())
        (nearest / (N - F) @ updates).distances()
    assert calls == {"distance_table": 1}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rows_that_are_not_finite_need_no_second_pass(value):
    x = like_gradients()
    x[2, 7] = x[5] = value
    updates, finite = rows(x), np.isfinite(x).all(axis=1)
    with passes() as calls:
        with pytest.raises(NonFinite) as caught:
            updates.distances()
        assert (updates.spoilt_by(caught.value) == ~finite).all()
        got = (updates[finite] - updates[finite].mean()).norms()
    np.testing.assert_allclose(got, np.linalg.norm(x[finite] - x[finite].mean(0), axis=1), 1e-6)
    assert calls == {"distance_table": 1}


def test_shards_that_make_different_passes_agree():
    """One shard takes the table and the other the Gram matrix, as two kinds of GPU would."""
    x = torch.tensor(hard("plain"), dtype=torch.float32)
    own, other, ids = rows_of(x[:, :4500]), rows_of(x[:, 4500:]), np.arange(N)

    def total(partial):
        gram = reference.gram(other, None)
        return partial + (gram if partial.ndim == 2 else np.stack([gram, 0 * gram]))

    got = Geometry(ids, own, kernels.backend("cpu"), total).squared_distances(ids, None)
    np.testing.assert_allclose(got, definitions.distances(x.double().numpy()) ** 2, 1e-12)
