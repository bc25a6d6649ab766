"""Each kernel against NumPy in float64. Run as a script, it checks Triton's without a GPU."""

import warnings

import numpy as np
import torch

from ddp_byz import kernels
from ddp_byz.kernels import rows_of
from tests import definitions

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def sample(n, d, dtype, device):
    """Rows that start at odd addresses, with many equal values, and their float64 copy."""
    values = torch.randn(n, d + 3, generator=torch.Generator().manual_seed(n))
    values[:, : d // 2] = values[:, : d // 2].mul(2).round()
    x = values.to(device, dtype)[:, 1 : d + 1]
    return x, x.cpu().double().numpy().copy()


def computed(kernel, x, count, *arguments):
    """The kernel's output, which must fill its rows and nothing around them."""
    canvas = x.new_full((count, x.shape[1] + 70), 777.0)
    kernel(rows_of(x), *arguments, canvas[:, : x.shape[1]])
    assert (canvas[:, x.shape[1] :] == 777).all()
    return canvas[:, : x.shape[1]].cpu().double().numpy()


def check_combine(backend, n, d, dtype, device):
    x, exact = sample(n, d, dtype, device)
    mix = np.random.default_rng(0).normal(size=(4, n)) / n
    mix[1, ::2] = mix[2] = mix[:, 0] = 0
    x[0] = torch.nan
    for weights in (mix, mix[1:2], mix[2:3]):
        got = computed(backend.combine, x, len(weights), weights)
        np.testing.assert_allclose(got, weights @ exact, atol=TOLERANCE[dtype])


def check_copies(backend, n, d, dtype, device):
    x, exact = sample(n, d, dtype, device)
    assert (computed(backend.combine, x, n, None) == exact).all()
    assert (computed(backend.combine, x[-1:], 3, None) == exact[-1]).all()
    got = computed(backend.combine, x, 3, np.full((1, n), 1 / n))
    np.testing.assert_allclose(got, exact.mean(0)[None].repeat(3, 0), atol=TOLERANCE[dtype])
    filled = computed(lambda _, out: backend.fill(-np.inf, out), x, 3)
    assert (filled == -np.inf).all()


def compare_order_statistics(backend, x, trim):
    n, exact = len(x), x.cpu().double().numpy()
    for statistic, count, right in [
        ("median", 2 - n % 2, definitions.median(exact)),
        ("trimmed", n - 2 * trim, definitions.trimmed_mean(exact, trim)),
        ("nearest", n - trim, definitions.meamed(exact, trim)),
    ]:
        got = computed(backend.order_mean, x, 1, None, count, statistic)
        np.testing.assert_allclose(got[0], right, atol=TOLERANCE[x.dtype], err_msg=statistic)


def check_order_mean(backend, n, d, dtype, device):
    compare_order_statistics(backend, sample(n, d, dtype, device)[0], n // 3)


def check_order_mean_with_missing_values(backend, n, d, dtype, device):
    """From none to all of a column's values are NaN or infinite, and often just too many."""
    x, rng = sample(n, d, dtype, device)[0], np.random.default_rng(0)
    edges = [0, 1, 2, n // 3 - 1, n // 3, n // 3 + 1, (n - 1) // 2, (n + 1) // 2, n]
    missing = torch.tensor(rng.random((n, d)).argsort(0) < np.resize(edges, d), device=device)
    x[missing] = x.new_tensor(rng.choice([np.nan, np.inf, -np.inf], int(missing.sum())))
    compare_order_statistics(backend, x, n // 3)


def check_mixed_order_mean(backend, n, d, dtype, device):
    x, exact = sample(n + 1, d, dtype, device)
    mix = np.tril(np.triu(np.random.default_rng(0).random((n, n + 1)), 1), 3)
    x[0] = torch.nan
    got = computed(backend.order_mean, x, 1, mix, 2 - n % 2, "median")
    np.testing.assert_allclose(got[0], np.median(mix @ exact, 0), atol=TOLERANCE[dtype])


def check_densely_mixed_order_mean(backend, n, d, dtype, device):
    """As after NNM. A row of NaN spoils only the sum that has weight on it."""
    x, exact = sample(n + 2, d, dtype, device)
    rng = np.random.default_rng(0)
    mix = rng.random((n, n + 2)) / n * (rng.random((n, n + 2)) < 0.8)
    x[-1], mix[:, -1] = torch.nan, 0
    mixed = mix @ exact
    if n > 2:
        mix[1, -1], mixed[1] = 0.5, np.nan
    got = computed(backend.order_mean, x, 1, mix, 2 - n % 2, "median")
    np.testing.assert_allclose(got[0], definitions.median(mixed), atol=TOLERANCE[dtype])


def check_moments(backend, n, d, dtype, device):
    x, exact = sample(n, d, dtype, device)
    expected = [exact.mean(0), exact.std(0, ddof=min(1, n - 1))]
    np.testing.assert_allclose(computed(backend.moments, x, 2), expected, atol=TOLERANCE[dtype])


def check_gram(backend, n, d, dtype, device):
    x, exact = sample(n, d, dtype, device)
    x[-1], exact[-1] = x[0], exact[0]
    gram = backend.gram(rows_of(x), None)
    np.testing.assert_allclose(gram, exact @ exact.T, atol=1e-10)
    assert (gram == gram.T).all() and (gram[0] == gram[-1]).all()
    centred = exact - exact[n // 2]
    centred[n // 2] = exact[n // 2]
    np.testing.assert_allclose(backend.gram(rows_of(x), n // 2), centred @ centred.T, atol=1e-10)


def check_measure(backend, n, d, dtype, device):
    x, exact = sample(n, d, dtype, device)
    expected = np.sum([exact**2, exact * exact[-1], (exact - exact[-1]) ** 2], axis=2)
    np.testing.assert_allclose(backend.measure(rows_of(x)), expected, atol=1e-10)


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def exact_table(x):
    x = x.cpu().double().numpy()
    table = np.array([((x - row) ** 2).sum(axis=1) for row in x])
    np.fill_diagonal(table, (x**2).sum(axis=1))
    return table


def compare_distance_table(backend, n, d, dtype, device):
    """Independent rows, a cluster far from zero, copies, and rows of one repeated value."""
    x = sample(n, d, dtype, device)[0]
    x[1::3] = 100 + x[1::3] * 16 * torch.finfo(dtype).eps * 100
    x[2::3] = x[2::3, -1:] + 0.1
    x[-1] = x[0]
    table = backend.distance_table(rows_of(x))
    np.testing.assert_allclose(table, exact_table(x), rtol=1e-6)
    assert (table == table.T).all() and (table[0, 1:-1] == table[-1, 1:-1]).all()
    x[0, -1], x[-1, d // 2] = torch.inf, torch.nan
    norms = backend.distance_table(rows_of(x)).diagonal()
    assert np.isnan(norms).nonzero()[0].tolist() == sorted({0, n - 1})


def compare_long_measures(backend, device):
    """Long rows may be summed in float32, but not where that would overflow or lose them."""
    for scale in 1, 1e30, 1e-30:
        x = scale * sample(2, 4500, torch.float32, device)[0]
        exact = x.cpu().double().numpy()
        expected = np.sum([exact**2, exact * exact[-1], (exact - exact[-1]) ** 2], axis=2)
        room = 1e-7 * expected.max()
        np.testing.assert_allclose(backend.measure(rows_of(x)), expected, rtol=0, atol=room)


def interpret():
    warnings.filterwarnings("error", "ddp_byz uses plain torch")
    backend = kernels.backend("cuda")
    for n, d, dtype in [(11, 601, torch.float32), (4, 70, torch.float64), (130, 34, torch.float16)]:
        for check in CHECKS:
            check(backend, n, d, dtype, "cpu")
    for n, dtype in [(1, torch.float32), (6, torch.bfloat16), (11, torch.float32)]:
        compare_distance_table(backend, n, 4500, dtype, "cpu")
    compare_long_measures(backend, "cpu")
    # With the least of cards, one program makes many runs. AMD's cards take no dot.
    backend.launching.card_of = lambda _: backend.launching.Card.of(1, 94, is_amd=True)
    compare_distance_table(backend, 23, 4700, torch.float32, "cpu")
    check_gram(backend, 19, 100, torch.float32, "cpu")


if __name__ == "__main__":
    interpret()
