import numpy as np
import pytest

from ddp_byz.cohorts import CohortSizes, draw_cohorts
from ddp_byz.errors import InputError


def test_sizes_are_a_number_or_a_range():
    assert CohortSizes.parse("4", 100) == (4, 4)
    assert CohortSizes.parse(" 2 - 6 ", 6) == (2, 6)


@pytest.mark.parametrize("text", ["", "0", "six", "6-2", "2-", "-2", "2.5", "11", "2-11"])
def test_bad_sizes_name_the_flag(text):
    with pytest.raises(InputError, match="--cohort-size"):
        CohortSizes.parse(text, 10)


@pytest.mark.parametrize("clients", [6, 7, 11, 100])
@pytest.mark.parametrize("sizes", [(1, 1), (4, 4), (6, 6), (2, 6)])
def test_every_client_is_in_one_cohort_and_none_is_too_small(clients, sizes):
    for seed in range(10):
        cohorts = draw_cohorts(clients, CohortSizes(*sizes), 1, np.random.default_rng(seed))
        assert sorted(np.concatenate(cohorts)) == list(range(clients))
        assert min(map(len, cohorts)) >= sizes[0]


def test_clients_left_over_are_spread_out():
    cohorts = draw_cohorts(100, CohortSizes(6, 6), 1, np.random.default_rng(0))
    assert sorted(map(len, cohorts)) == [6] * 12 + [7] * 4


def test_a_range_draws_each_size():
    cohorts = draw_cohorts(1000, CohortSizes(2, 6), 1, np.random.default_rng(0))
    assert set(map(len, cohorts)) == {2, 3, 4, 5, 6}


@pytest.mark.parametrize(("fraction", "count"), [(0.4, 10), (0.001, 1)])
def test_a_share_of_the_cohorts_is_selected(fraction, count):
    assert len(draw_cohorts(100, CohortSizes(4, 4), fraction, np.random.default_rng(0))) == count
