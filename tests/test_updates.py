"""`Updates` against the same sums and measures of a plain float64 matrix."""

import numpy as np
import pytest
import torch

from ddp_byz import InputError, Updates, aggregate
from ddp_byz.updates import storage, updates
from ddp_byz.updates.geometry import NonFinite
from ddp_byz.updates.layout import Layout
from tests import definitions
from tests.rules.contract import assert_close, sample
from tests.rules.costs import passes


def of(x, device="cpu"):
    return Updates.of([torch.tensor(x, device=device)])


def values(rows):
    return rows.tensor().cpu().numpy()


# Each is written alike for Updates and for an array.
SUMS = {
    "stored": lambda x: x,
    "slice": lambda x: x[2:][::-1],
    "repeats": lambda x: x[[3, 0, 3, -1]],
    "mask": lambda x: x[np.arange(len(x)) % 3 > 0],
    "scaled": lambda x: -2 * x / 3,
    "centred": lambda x: x - np.full((1, len(x)), 1 / len(x)) @ x,
    "differences": lambda x: x[1:] - x[:-1],
    "mixed twice": lambda x: sample(4, 5) @ (sample(5, len(x)) @ x),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("n", [11, 16, 131])
def test_measures_of_sums(name, n, device):
    x = sample(n, 67)
    right = SUMS[name](x)
    centred = right - right[1]
    for measure, expected in [
        (values, right),
        (Updates.distances, definitions.distances(right)),
        (Updates.norms, np.linalg.norm(right, axis=1)),
        (Updates.inner_products, right @ right.T),
        (lambda rows: rows.inner_products(about=1), centred @ centred.T),
        (lambda rows: values(rows.mean_and_std()[0].stack(rows[0])), [right.mean(0), right[0]]),
        (lambda rows: values(rows.mean_and_std()[1])[0], right.std(0, ddof=1)),
    ]:
        assert_close(measure(SUMS[name](of(x, device))), expected, 1e-12)


@pytest.mark.parametrize("n", [11, 16, 131])
@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize("kind", ["row", "mean", "zeros", "adopted"])
def test_measures_against_a_point(n, measured, kind, device):
    x, other = sample(n, 67), sample(1, 67, seed=1)[0]
    right = {"row": x[2], "mean": x.mean(0), "zeros": 0 * other, "adopted": other}[kind]
    for measure, expected in [
        (Updates.distances_to, np.linalg.norm(x - right, axis=1)),
        (Updates.cosines, [definitions.cosine(row, right) for row in x]),
    ]:
        rows = of(x, device)
        if measured:
            rows.distances()
        adopted = rows.adopt(torch.tensor(other))
        point = {"row": rows[2], "mean": rows.mean(), "zeros": rows.zeros(), "adopted": adopted}
        assert_close(measure(rows, point[kind]), expected, 1e-12)
        assert_close(rows.norms(), np.linalg.norm(x, axis=1), 1e-12)


@pytest.mark.parametrize("name", ["stored", "centred"])
def test_column_statistics(name, device):
    x = sample(11, 1031)
    rows, x = SUMS[name](of(x, device)), SUMS[name](x)
    assert_close(values(rows.median())[0], definitions.median(x), 1e-14)
    assert_close(values(rows.trimmed_mean(2))[0], definitions.trimmed_mean(x, 2), 1e-14)
    assert_close(values(rows.mean_nearest_median(9))[0], definitions.meamed(x, 2), 1e-14)


def test_a_value_that_is_not_finite_is_missing_from_its_column(device):
    nan, inf = np.nan, np.inf
    columns = [[nan, 1, 2, 4, 9], [-inf, 1, 2, 4, 9], [inf, nan, 2, 4, 9], [inf, inf, nan, 4, 9]]
    rows = of(np.array(columns).T.copy(), device)
    for result, right in [
        (rows.median(), [3, 3, 4, nan]),
        (rows.trimmed_mean(1), [4, 4, nan, nan]),
        (rows.trimmed_mean(2), [3, 3, 5, nan]),
        (rows.mean_nearest_median(3), [7 / 3, 7 / 3, 5, nan]),
    ]:
        np.testing.assert_allclose(values(result)[0], right, rtol=1e-15)


@pytest.mark.parametrize("spec", ["median", "trimmed_mean", "meamed"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rows_that_are_not_finite_cause_no_bias(spec, value, device):
    x = torch.randn(11, 10_000, generator=torch.Generator().manual_seed(0)).to(device)
    x[7:] = value
    result = aggregate(x, spec, 4)
    torch.testing.assert_close(result, aggregate(x[:7], spec, 0))
    assert abs(result.mean()) < 0.02


@pytest.mark.filterwarnings("error")
def test_one_row_has_no_deviation(device):
    row = of(sample(3, 5), device)[0]
    for rows in row, 2 * row:
        assert not values(rows.mean_and_std()[1]).any()


def test_sums_make_no_pass_and_measures_share_one():
    rows = of(sample(11, 67))
    with passes() as calls:
        sums = [make(rows) for make in SUMS.values()]
        assert not calls
        for each in sums:
            each.distances(), each.norms(), each.cosines(rows.mean()), each.distances_to(rows[0])
    assert calls == {"gram": 1}


def test_a_row_of_zero_weight_may_hold_nan(device):
    x = sample(5, 67)
    x[1, 3] = np.nan
    rows = of(x, device)
    assert_close(values(rows.mean([1, 0, 1, 0, 0]))[0], (x[0] + x[2]) / 2, 1e-15)
    with pytest.raises(NonFinite) as caught:
        rows.distances()
    assert (rows[1:] - rows[:-1]).spoilt_by(caught.value).tolist() == [True, True, False, False]
    assert_close(rows[2:].distances(), definitions.distances(x[2:]), 1e-14)


def test_enormous_rows_cannot_cancel_to_hide_what_is_left():
    x = sample(3, 67)
    x[1:] = 1e30 * x[1], -1e30 * x[1]
    x[1:, 0] = 1e18
    pair = of(x)[1:].mean()
    assert values(pair)[0, 0] == 1e18
    assert pair.norms()[0] >= 1e18


def test_rows_too_small_to_measure_have_no_direction(device):
    x = sample(1, 67) * np.array([[1], [1e-140], [1e-200], [0]])
    rows = of(x, device)
    assert_close(rows.cosines(rows[0]), [1, 1, 0, 0], 1e-14)


def test_rows_keep_their_owners_until_they_are_mixed():
    rows = of(sample(5, 3))[[4, 1, 2]]
    assert (np.arange(3) * rows - rows.mean())[1:].workers.tolist() == [1, 2]
    assert rows.mean().workers is None
    assert values(rows[[]]).shape == (0, 3)


def test_weights_on_the_stored_rows():
    rows = of(sample(4, 3))
    assert (rows[[3, 1, 3, 3]].mean()).weights_on(rows).tolist() == [[0, 0.25, 0, 0.75]]
    assert rows.median().weights_on(rows) is None


def test_functions_of_columns_see_every_chunk(device, monkeypatch):
    monkeypatch.setattr(updates, "CHUNK_VALUES", 1)
    x = sample(5, 203)
    rows, widths = 2 * of(x, device), []
    largest = rows.map_columns(lambda chunk: widths.append(chunk.shape[1]) or chunk.amax(dim=0))
    assert widths == [64, 64, 64, 11]
    assert_close(values(largest)[0], 2 * x.max(0), 0)
    assert_close(rows.sum_columns(lambda chunk: chunk.abs().sum(dim=1)), 2 * abs(x).sum(1), 1e-14)


@pytest.mark.parametrize("which", [range(5, 40), np.array([0, 7, 8, 66])])
def test_a_choice_of_columns(which, device):
    x = sample(5, 67)
    chosen = (2 * of(x, device))[1:].columns(which)
    assert_close(chosen.distances(), definitions.distances(2 * x[1:, which]), 1e-14)


@pytest.mark.parametrize("edges", [(0, 30, 67), (0, 0, 16, 17, 67, 67)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_shards_side_by_side_hold_the_whole(edges, dtype, monkeypatch):
    monkeypatch.setattr(storage, "NOISE_COLUMNS", 21)
    x, other = (torch.tensor(sample(n, 67), dtype=dtype) for n in (5, 2))

    def made(start, stop):
        rows = Updates.of([x[:, start:stop]], Layout(67, start, stop))
        new = rows.noise([1, 2]), rows.noise([1], "uniform"), rows.indicator([0, 16, 66])
        everything = rows.stack(*new, rows.adopt(other), rows.median(), rows.full(3))
        some = [rows.columns(which).local() for which in (range(10, 40), np.array([3, 16, 50]))]
        nested = everything.columns(range(10, 40)).columns(np.array([0, 6, 29]))
        return everything.local(), nested.local(), *some

    shards = map(made, edges[:-1], edges[1:])
    for whole, *parts in zip(made(0, 67), *shards, strict=True):
        assert torch.equal(torch.cat(parts, dim=1), whole)


def test_misuse_is_refused_before_any_kernel_reads_or_writes():
    rows, others = of(sample(16, 7)), of(sample(16, 3))
    for misuse, message in [
        (lambda: rows + others, "do not mix"),
        (lambda: rows.stack(others), "do not mix"),
        (lambda: rows.distances_to(others[0]), "do not mix"),
        (lambda: rows.cosines(rows.columns(range(2))[0]), "do not mix"),
        (lambda: rows.cosines(rows[:2]), "against one row"),
        (lambda: [1, 2] @ rows, "cannot take weights"),
        (lambda: rows.trimmed_mean(8), "Cannot keep 0 of 16"),
        (lambda: rows.mean_nearest_median(17), "Cannot keep 17 of 16"),
        (lambda: rows.local(torch.zeros(16, 7)), "cannot be written"),
        (lambda: rows.local(torch.zeros(16, 3).double()), "cannot be written"),
        (lambda: rows.local(torch.zeros(7, 16).double().T), "cannot be written"),
        (lambda: rows.columns(range(5, 9)), "from 0 to 6"),
        (lambda: rows.columns(range(0, 6, 2)), "from 0 to 6"),
        (lambda: rows.columns(np.array([4, 2])), "rising order"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
    with pytest.raises(InputError, match="do not fit"):
        rows.adopt(torch.zeros(8))
