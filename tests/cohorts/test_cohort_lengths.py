import pytest
import torch

from ddp_byz.cohorts import Server, make_defense
from ddp_byz.cohorts.detectors.alignment import Reading
from tests.cohorts.cohort_world import ATTACKERS, CLIENTS, SIZES, World
from tests.training import toys


def server(detector, defense="belief"):
    return Server(detector, make_defense(defense, CLIENTS, len(ATTACKERS), SIZES))


@pytest.mark.parametrize("attack", [*(f"ipm:epsilon={e}" for e in (2, 8, 64, 1000)), "optimal_ipm"])
def test_ipm_of_any_strength_costs_under_a_point_and_its_senders_go(attack, tmp_path):
    settings = toys.COHORTS | {"steps": 25}
    clean = toys.train(tmp_path / "clean", **settings)
    attacked = toys.train(tmp_path / "attacked", attack=attack, **settings)
    assert (attacked["attackers_removed"], attacked["honest_removed"]) == (3, 0)
    assert attacked["accuracy"] >= clean["accuracy"] - 0.01
    assert attacked["loss"] == pytest.approx(clean["loss"], rel=0.3)


@pytest.mark.parametrize("defense", ["belief", "scoring", "bayesian", "drop"])
@pytest.mark.parametrize("factor", [4, -4, 64, -1000])
def test_long_means_are_dropped_even_if_every_round_has_no_other(detector, defense, factor):
    world, judge = World(1), server(detector, defense)
    for _ in range(10):
        round = world.round()
        verdict = judge.judge(round._replace(means=factor * round.means))
        assert not verdict.keep.any()
        assert not verdict.removed or defense in ("scoring", "bayesian")  # which blame any flag
    assert world.play(judge).keep.all()


def test_the_limit_follows_the_schedule(detector):
    round = World(1).round()._replace(local_lr_factor=0.05)
    round.means[1:] *= 0.05
    found = detector.examine(round)
    assert (found.excess > 1).tolist() == [True] + 7 * [False]
    assert found.alignment[1:].mean() == pytest.approx(1, abs=0.2)


def test_a_short_mean_that_points_far_back_is_over_the_limit(detector):
    round, direction = World(1).round(), detector.direction
    back = -1.7 * (round.means @ direction).max() * direction / direction.square().sum()
    round.means[0] = back
    excess, limit = detector.length_limit.judge(Reading.of(round, direction))
    assert back.norm() * 3**0.5 < limit and (excess > 1).tolist() == [True] + 7 * [False]


def test_reversed_cohorts_are_dropped_where_they_are_most_of_a_round(detector):
    round = World(1).round()
    round.means[2:] *= -torch.linspace(0.5, 1, 6)[:, None]
    assert server(detector).judge(round).keep.tolist() == 2 * [True] + 6 * [False]
