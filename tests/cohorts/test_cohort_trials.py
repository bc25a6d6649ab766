"""Attackers try the detector."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ddp_byz import Attack
from ddp_byz.training.calibration import calibrate
from tests.training import toys

SETTINGS = toys.COHORTS | {"partition": "dirichlet"}
TRIALS = []


class Reversed(Attack):
    def forge(self, honest, f):
        return (2 - 2.0**self.context.step) * honest.mean()


class Tried(Reversed):
    searches_detector = True

    def forge(self, honest, f):
        forged = super().forge(honest, f)
        self.detector.trial(honest.mean())
        TRIALS.append(self.detector.trial(forged))
        return forged


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    calibrate(made := toys.trainer(**SETTINGS))
    torch.save(made.detector.state_dict(), path := tmp_path_factory.mktemp("trials") / "saved.pt")
    return f"vae:calibration={path}"


def rounds(detector, attack):
    """This rank's trials, and each round's attackers, dropped clients and verdict."""
    TRIALS.clear()
    made, seen = toys.trainer(dist.group.WORLD, attack=attack, detector=detector, **SETTINGS), []
    calibrate(made)
    for number in range(6):
        made.apply(step := made.decide(number))
        seen.append((step.attacking, step.decision.rejected, step.decision.verdict))
    return TRIALS, seen


def test_a_trial_foretells_the_verdict_on_another_rank_and_changes_nothing(four_ranks, detector):
    (_, seen), *_, (trials, _) = four_ranks(rounds, detector, f"{__name__}.Tried")
    assert len(trials) > 3 and {True, False} == {*np.concatenate([t.passes for t in trials])}
    for trial, (attackers, dropped, verdict) in zip(trials, seen, strict=False):
        np.testing.assert_allclose(trial.findings.losses, verdict.losses, rtol=1e-3)
        assert trial.findings.unfit.tolist() == verdict.flagged.tolist()
        assert trial.passes.tolist() == (~dropped[attackers]).tolist()
    gates = [
        [verdict.gate for *_, verdict in rounds(detector, f"{__name__}.{attack}")[1]]
        for attack in ("Tried", "Reversed")
    ]
    assert gates[0] == gates[1]


def test_patient_pushes_as_far_as_the_detector_lets_pass(detector):
    def dropped(attack):
        return sum(
            dropped[attackers].sum() for attackers, dropped, _ in rounds(detector, attack)[1]
        )

    assert dropped("patient") == 0 < dropped("nudge:size=32")
    assert (
        rounds(detector, "patient")[1][0][2].losses.max()
        > 1.2 * rounds(detector, "none")[1][0][2].losses.max()
    )
