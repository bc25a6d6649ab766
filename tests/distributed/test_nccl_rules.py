"""The checks that every test on the pool of ranks passes do catch what NCCL would not take."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ddp_byz.distributed.ranks import Ranks
from tests.nccl_rules import Call, check_logs, marking_host_tensors

GPU = torch.device("cpu")  # a stand-in: what counts is that a tensor names it
FAULTS = [
    ("on the host", lambda: dist.broadcast(torch.zeros(2).double()[:1], group_src=0)),
    ("on the host", lambda: dist.all_reduce(torch.from_numpy(np.zeros(2)).new_ones(3))),
    ("on the host", lambda: dist.all_reduce(torch.zeros(2, device=GPU).cpu())),
    ("not contiguous", lambda: dist.all_reduce(torch.zeros(4, device=GPU)[::2])),
    ("torch.int16", lambda: dist.all_reduce(torch.zeros(2, dtype=torch.int16, device=GPU))),
    ("overlap", lambda: dist.all_to_all_single(*[torch.zeros(4, device=GPU)] * 2)),
]


def complaint(fault):
    with pytest.raises(AssertionError) as caught:
        marking_host_tensors(FAULTS[fault][1])()
    return str(caught.value)


@pytest.mark.parametrize("fault", range(len(FAULTS)))
def test_a_ranks_own_fault_is_caught(four_ranks, fault):
    assert all(FAULTS[fault][0] in text for text in four_ranks(complaint, fault))


@pytest.mark.parametrize(
    "second",
    [[], [Call((0, 1), ("b",), [2, 0], [1, 0])], [Call((0, 1), ("a",), [2, 0], [3, 0])]],
    ids=["missing", "another", "runs"],
)
def test_ranks_that_disagree_are_caught(second):
    first = [Call((0, 1), ("a",), [0, 1], [0, 2])]
    check_logs([first, [Call((0, 1), ("a",), [2, 0], [1, 0])]])
    with pytest.raises(AssertionError):
        check_logs([first, second])


def backend():
    return Ranks(GPU, dist.group.WORLD).backend


def test_the_pool_takes_nccls_path_unless_told(four_ranks):
    assert four_ranks(backend) == ["nccl"] * 4
    assert four_ranks(backend, as_nccl=False) == ["gloo"] * 4
