from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ddp_byz.distributed.launch import choose_backend


@pytest.mark.parametrize(
    ("gpus", "backend"),
    [
        (["a", "b", "c", "d"], "nccl"),  # also if each rank is shown only its own
        (["a"], "nccl"),
        (["a", "b", "a", "b"], "gloo"),  # two torchruns on a machine with two GPUs
        (["a", "a", "a"], "gloo"),
        (["a", ""], "gloo"),
        ([""], "gloo"),
    ],
)
def test_nccl_needs_a_different_gpu_for_each_rank(gpus, backend):
    store, size = dist.HashStore(), len(gpus)
    with ThreadPoolExecutor(size) as ranks:
        chosen = ranks.map(lambda rank: choose_backend(store, rank, size, gpus[rank]), range(size))
    assert set(chosen) == {backend}
