import numpy as np
import pytest

from ddp_byz import InputError
from ddp_byz.distributed.placement import place


def test_the_papers_workers_on_four_ranks():
    assert place(11, 4, attackers_compute=False, ranks=4).counts == [2, 2, 2, 5]
    assert place(11, 4, attackers_compute=True, ranks=4).counts == [2, 3, 3, 3]


@pytest.mark.parametrize("compute", [False, True])
@pytest.mark.parametrize("attackers", [0, 4, 10])
@pytest.mark.parametrize("ranks", range(2, 12))
def test_every_rank_hosts_a_worker_and_rank_0_no_attacker(ranks, attackers, compute):
    placement = place(11, attackers, compute, ranks)
    assert len(placement.counts) == ranks and min(placement.counts) >= 1
    assert placement.workers == 11 and (placement.hosts[11 - attackers :] > 0).all()
    load = np.bincount(placement.hosts[: 11 if compute else 11 - attackers], minlength=ranks)
    assert np.ptp(load) <= 1 or attackers == 10


def test_more_ranks_than_workers():
    with pytest.raises(InputError, match="12 ranks for 11 workers"):
        place(11, 4, True, 12)
