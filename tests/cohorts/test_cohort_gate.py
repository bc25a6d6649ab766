import numpy as np
import pytest

from ddp_byz.cohorts.detectors.gate import Gate


@pytest.fixture
def gate():
    return Gate.fit([np.array([1.0, 1, 1, 5]), np.array([1.0, 1, 5, 5]), np.array([2.0, 2, 2, 2])])


def test_thresholds_are_the_maxima_of_the_clean_rounds(gate):
    assert gate == Gate(sigma=2, distance=3, largest=5, typical=2)


def test_an_open_gate_flags_losses_above_the_mean(gate):
    flagged, excess, readings = gate.judge(np.array([3.0, 15, 30, 60]))
    assert flagged.tolist() == [False, False, True, True]
    assert excess.tolist() == [0.4, 2, 4, 8]
    assert (readings["open"], readings["distance"], readings["ceiling"]) == (1, 33, 7.5)


@pytest.mark.parametrize("losses", [[1.0, 1, 7, 7], [1.0] * 19 + [7]], ids=["distance", "sigma"])
def test_either_check_keeps_the_gate_shut(gate, losses):
    flagged, _, readings = gate.judge(np.array(losses))
    assert not flagged.any()
    assert not readings["open"]


def test_non_finite_losses_are_flagged_and_leave_the_readings_alone(gate):
    flagged, _, readings = gate.judge(np.array([1.0, np.inf, 3]))
    assert flagged.tolist() == [False, True, False]
    assert (readings["sigma"], readings["distance"], gate.drift) == (1, 1, 1)
    assert gate.judge(np.full(3, np.inf))[0].all()


def test_the_ceiling_follows_a_slow_drift_but_not_an_attack(gate):
    for _ in range(300):
        gate.judge(np.array([6.0, 6, 100]))
    assert gate.drift == 1
    for _ in range(300):
        readings = gate.judge(np.array([6.0, 6, 6]))[2]
    assert readings["ceiling"] == pytest.approx(3 * 7.5, rel=0.01)
