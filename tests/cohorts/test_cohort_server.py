import copy

import numpy as np
import pytest
import torch

from ddp_byz.cohorts import Defense, Server, make_defense, make_detector
from tests.cohorts.cohort_world import ATTACKERS, CLIENTS, SIZES, World, model, through_a_file


def server(detector, defense="belief"):
    return Server(detector, make_defense(defense, CLIENTS, len(ATTACKERS), SIZES))


def removals(world, server, rounds):
    return [removal for _ in range(rounds) for removal in world.play(server).removed]


@pytest.mark.parametrize(
    ("attack", "evidence"),
    [
        *((attack, "cohorts were flagged") for attack in ("negated_model", "noise", "backdoor")),
        ("nan", "cohorts were flagged"),
        ("reversed", "its updates are reversed"),
    ],
)
def test_belief_removes_the_attackers_alone(detector, attack, evidence):
    world = World(1, attack)
    removed = removals(world, server(detector), 30)
    assert sorted(client for client, _ in removed) == ATTACKERS
    assert all(evidence in words for _, words in removed)
    assert world.weights.isfinite().all()


@pytest.mark.parametrize("defense", ["belief", "scoring", "bayesian"])
def test_a_clean_run_that_outlasts_its_calibration_removes_no_one(detector, defense):
    assert removals(World(2), server(detector, defense), 200) == []


@pytest.mark.parametrize("defense", ["belief", "scoring", "bayesian", "drop"])
@pytest.mark.parametrize("attack", ["negated_model", "nan"])
def test_just_the_clean_cohorts_are_kept(detector, defense, attack):
    round = World(3, attack).round()
    verdict = server(detector, defense).judge(round)
    assert verdict.keep.tolist() == [not np.isin(c, ATTACKERS).any() for c in round.cohorts]
    assert np.isfinite([*verdict.gate.values(), *verdict.suspicion]).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_rounds_with_no_sound_cohort_keep_none_and_remove_no_one(detector, value):
    world, judge = World(4), server(detector)
    for _ in range(20):
        round = world.round()
        verdict = judge.judge(round._replace(means=torch.full_like(round.means, value)))
        assert verdict.flagged.all() and not verdict.keep.any() and not verdict.removed
    assert world.play(judge).keep.all()


def test_no_defense_needs_no_detector_and_keeps_everything():
    assert server(None, "none").judge(World(5, "nan").round()).keep.all()
    with pytest.raises(ValueError, match="needs a detector"):
        server(None)


@pytest.mark.parametrize("defense", ["belief", "scoring", "bayesian:warmup=3", "drop"])
@pytest.mark.parametrize(("attack", "pause"), [("noise", 0), ("noise", 2), ("reversed", 9)])
def test_a_resumed_server_goes_on_bit_for_bit(detector, defense, attack, pause):
    world, first = World(6, attack), server(detector, defense)
    removals(world, first, pause)
    twin, second = copy.deepcopy(world), server(make_detector("vae", model()), defense)
    second.load_state_dict(through_a_file(first.state_dict()))
    second.defense.ledger.load_state_dict(through_a_file(first.defense.ledger.state_dict()))
    for _ in range(12):
        np.testing.assert_equal(tuple(twin.play(second)), tuple(world.play(first)))


class RemoveAtOnce(Defense):
    def update(self, cohorts, findings):
        return [(int(cohorts[findings.losses.argmax()][0]), "in the worst cohort")]


def test_a_users_defense(detector):
    verdict = World(7, "noise").play(server(detector, f"{__name__}.RemoveAtOnce"))
    assert [evidence for _, evidence in verdict.removed] == ["in the worst cohort"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_means_on_a_gpu_get_the_same_losses(detector):
    round = World(8, "noise").round()
    expected = detector.examine(round).losses
    on_gpu = round._replace(means=round.means.cuda(), weights=round.weights.cuda())
    assert detector.examine(on_gpu).losses == pytest.approx(expected, rel=1e-2)
