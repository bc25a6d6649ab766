import itertools

import numpy as np
import pytest
import torch

from ddp_byz import kernels
from ddp_byz.kernels import rows_of
from ddp_byz.kernels.networks import network
from tests.kernels import kernel_checks
from tests.kernels.kernel_checks import CHECKS

pytestmark = pytest.mark.filterwarnings("error:ddp_byz uses plain torch")

CASES = [
    (1, 1, torch.float32),
    (2, 64, torch.float32),
    (11, 2051, torch.float32),
    (20, 1024, torch.float32),
    (35, 131, torch.float32),
    (150, 77, torch.float32),
    (11, 333, torch.float64),
    (11, 333, torch.float16),
    (11, 333, torch.bfloat16),
    (5, 2051, torch.bfloat16),
    (150, 77, torch.float64),
]


@pytest.mark.parametrize(("n", "d", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("check", CHECKS)
def test_kernel_equals_numpy(check, n, d, dtype, device):
    check(kernels.backend(device.type), n, d, dtype, device)


@pytest.mark.parametrize(
    ("n", "d", "dtype"),
    [
        (9, 4096, torch.float32),
        (11, 200_003, torch.float32),
        (23, 5001, torch.float32),
        (101, 4111, torch.float32),
        (13, 5001, torch.bfloat16),
        (53, 5001, torch.float16),
    ],
    ids=str,
)
def test_distance_table_equals_numpy(n, d, dtype, device_name):
    backend = kernels.backend(device_name)
    if device_name == "cuda" and backend.launching.card_of(torch.device("cuda")).has_fast_gram:
        pytest.skip("this card takes the Gram matrix instead")
    kernel_checks.compare_distance_table(backend, n, d, dtype, device_name)


def test_long_rows_are_measured_at_any_scale(device):
    kernel_checks.compare_long_measures(kernels.backend(device.type), device)


def test_the_distance_table_leaves_subnormal_floats_switched_on():
    kernels.backend("cpu").distance_table(rows_of(torch.ones(9, 5000)))
    assert (torch.tensor(1e-38) / 100).item() > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_copies_of_rows_longer_than_the_cache(dtype, device):
    kernel_checks.check_copies(kernels.backend(device.type), 2, 700_001, dtype, device)


@pytest.mark.parametrize("size", [1, 15, 17, 600_001])
@pytest.mark.parametrize("kind", ["normal", "uniform"])
def test_noise_is_torchs_own_draw_wherever_it_is_cut(size, kind, device):
    seeds, backend = [0, 7, 2**32 - 1, 2**62 + 5], kernels.backend(device.type)
    backend.noise(seeds, kind, size, 0, whole := torch.empty(4, size, device=device))
    for seed, row in zip(seeds, whole, strict=True):
        draw = getattr(torch.empty(size, device=device), f"{kind}_")
        expected = draw(generator=torch.Generator(device).manual_seed(seed))
        assert row.equal(expected)
    cuts = sorted({0, size // 3, max(0, size - 17), max(0, size - 9), size - 1, size})
    for start, stop in itertools.pairwise(cuts):
        canvas = whole.new_full((4, stop - start + 20), 777.0)
        backend.noise(seeds, kind, size, start, canvas[:, :-20])
        assert canvas[:, :-20].equal(whole[:, start:stop]) and (canvas[:, -20:] == 777).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_noise_on_a_cpu_is_float32s_rounded(dtype):
    wide, narrow = torch.empty(2, 990), torch.empty(2, 990, dtype=dtype)
    for out in (wide, narrow):
        kernels.backend("cpu").noise([1, 2], "normal", 1000, 10, out)
    assert narrow.equal(wide.to(dtype))


@pytest.mark.parametrize("n", range(1, 13))
def test_pruned_network_groups_the_ranks(n):
    """A network that handles all inputs of zeros and ones handles all inputs."""
    inputs = np.array(list(itertools.product((0, 1), repeat=n)))
    for window in [None, *(range(trim, n - trim) for trim in range((n + 1) // 2))]:
        wires = inputs.copy()
        for i, j in network(n, window):
            wires[:, [i, j]] = np.sort(wires[:, [i, j]])
        groups = np.split(wires, [window.start, window.stop] if window else n, axis=1)
        assert (np.hstack([np.sort(group) for group in groups]) == np.sort(inputs)).all()


def test_threads_do_not_change_a_bit():
    x, backend = torch.randn(5, 1_000_003), kernels.backend("cpu")
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        backend.order_mean(rows_of(x), None, 1, "trimmed", median := torch.empty(1, x.shape[1]))
        assert torch.equal(median[0], x.median(dim=0).values)
        results.append(backend.gram(rows_of(x), None))
        assert torch.get_num_threads() == count
    torch.set_num_threads(threads)
    assert (results[0] == results[1]).all()
    np.testing.assert_allclose(results[0], x.double() @ x.double().T, atol=1e-6)


def test_offsets_are_64_bit(device_name):
    """Three rows that overlap in memory, each longer than 2^31, and zero but at their ends."""
    d = 2**31 + 64
    if device_name == "cpu":
        memory = torch.from_numpy(np.zeros(d + 2, dtype=np.float16))  # pages stay unmapped
    else:
        memory = torch.zeros(d + 2, dtype=torch.float16, device=device_name)
    memory[-3:] = torch.tensor([1.0, 2.0, 4.0])
    x, backend = memory.as_strided((3, d), (1, 1)), kernels.backend(device_name)
    assert backend.gram(rows_of(x), None).tolist() == [[1, 2, 4], [2, 5, 10], [4, 10, 21]]
    out = x.new_empty(1, d)
    backend.order_mean(rows_of(x), None, 1, "trimmed", out)
    assert out[0, -3:].tolist() == [0, 1, 2]
