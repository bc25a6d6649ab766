import pytest
import torch

from ddp_byz import kernels
from tests.rank_pool import RankPool

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "reference", "cuda"])
def device(request, monkeypatch):
    """A device for each back end: Numba, plain torch on CPU tensors, and Triton."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "reference":
        reference = kernels.backend("reference")
        monkeypatch.setattr(kernels, "backend", lambda device_type: reference)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device_name(request):
    return request.param


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory, private_cache):
    pool = RankPool(4, lambda: tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """As under torchrun. Convolutions round differently on more, and runs are compared bitwise."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Calibrations of earlier runs must not reach the tests, nor the tests' reach the user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
