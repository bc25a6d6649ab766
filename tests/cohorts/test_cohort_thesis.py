import numpy as np
import pytest

from ddp_byz.cohorts import CohortSizes, make_defense
from ddp_byz.errors import InputError
from tests.cohorts.cohort_world import findings

PAIRS = CohortSizes(2, 2)
COHORTS = [np.array([0, 1]), np.array([2, 3])]


def removed(defense, excess):
    return [client for client, _ in defense.update(COHORTS, findings(excess))]


@pytest.mark.parametrize(
    ("attackers", "size", "threshold"), [(30, 2, 10), (10, 2, 3), (30, 4, 10), (0, 2, 10)]
)
def test_the_score_threshold_follows_the_formula_where_it_is_defined(attackers, size, threshold):
    assert make_defense("scoring", 100, attackers, CohortSizes(size, size)).threshold == threshold


def test_scoring_counts_up_and_down_and_starts_a_replacement_afresh():
    scoring = make_defense("scoring:threshold=2", 4, 1, PAIRS)
    assert removed(scoring, [9, 0]) == []
    assert removed(scoring, [0, 0]) == []  # the gate is shut
    assert scoring.scores.tolist() == [1, 1, -1, -1]
    assert removed(scoring, [9, 0]) == [0, 1]
    assert scoring.scores.tolist() == [0, 0, -2, -2]


def test_bayesian_multiplies_the_odds_as_algorithm_4_does():
    bayesian = make_defense("bayesian:precision=0.8,specificity=0.9,ratio=20,warmup=1", 4, 1, PAIRS)
    assert removed(bayesian, [9, 0]) == removed(bayesian, [9, 0]) == []
    assert np.exp(bayesian.log_odds[[0, 2]]) == pytest.approx([0.8 / 0.1 / 3, 0.2 / 0.9 / 3])
    assert bayesian.update(COHORTS, findings([9, 0]))[0] == (0, "odds of 21 to 1")
    assert np.exp(bayesian.log_odds[0]) == pytest.approx(1 / 3)


def test_bayesian_can_remove_when_it_expects_no_attacker():
    bayesian = make_defense("bayesian", 4, 0, PAIRS)
    assert [removed(bayesian, [9, 0]) for _ in range(3)] == [[], [], [0, 1]]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bayesian:precision=1", "below 1"),
        ("scoring:threshold=0", "at least 1"),
        ("belief:odds=1", "above 1"),
        ("beleif", "Did you mean 'belief'"),
        ("builtins.print", "subclass of ddp_byz.cohorts.Defense"),
    ],
)
def test_bad_specs_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        make_defense(spec, 4, 1, PAIRS)
