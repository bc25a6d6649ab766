"""What version 0.1.1 stored. The expected values are that version's own."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ddp_byz.cohorts import Round, make_detector
from ddp_byz.common.files import load_tensors
from tests.cohorts.cohort_world import through_a_file
from tests.training import toys

STORED = Path(toys.__file__).with_name("format_1") / "hierarchical"


@pytest.mark.parametrize("saves", [0, 1])
def test_a_checkpoints_detector_goes_on_judging_as_it_did(saves):
    state = load_tensors(STORED / "checkpoint.pt")["mode"]["server"]["detector"]
    direction, level = state["alignment"]["direction"], state["alignment"]["table"][0][1]
    for _ in range(saves + 1):
        detector = make_detector("vae", nn.Sequential(nn.Flatten(), nn.Linear(36, 4)))
        detector.load_state_dict(state)
        state = through_a_file(detector.state_dict())

    unit = level * direction / direction.square().sum()
    means = torch.tensor([1, -0.6, -0.7, -0.8, -0.9, -100])[:, None] * unit
    cohorts = np.split(np.arange(12), 6)
    found = detector.examine(Round(0, means, cohorts, 0 * unit, 0.01, local_lr_factor=0.1))
    assert found.losses == pytest.approx([31.467, 35.161, 33.998, 33.074, 32.239, 27.183], 1e-3)
    assert found.alignment[:5] == pytest.approx([0.992, -0.595, -0.694, -0.794, -0.893], 1e-3)
    assert found.misaligned.tolist() == [False, False, False, True, True, True]
    assert (found.excess < 1).all()


def test_a_new_run_keeps_a_stored_vae_and_gains_a_length_limit(tmp_path):
    settings = toys.COHORTS | {"momentum": 0.5, "attack": "ipm:epsilon=64,start=4"}
    settings |= {"server_share": 0.0}  # so that the clients hold what they held in the stored run
    summary = toys.train(tmp_path, detector=f"vae:calibration={STORED}/calibration.pt", **settings)
    for line, stored in zip(toys.metrics_in(tmp_path)[:4], toys.metrics_in(STORED), strict=False):
        assert line["cohort_losses"] == pytest.approx(stored["cohort_losses"], rel=1e-3)
        assert line["gate"]["ceiling"] == pytest.approx(stored["gate"]["ceiling"], rel=1e-3)
    assert (summary["attackers_removed"], summary["honest_removed"]) == (3, 0)
