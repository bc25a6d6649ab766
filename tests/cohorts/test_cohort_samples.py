"""What the server's own samples are for, in whole runs."""

import numpy as np
import pytest
import torch

from ddp_byz.errors import InputError
from ddp_byz.training.calibration import calibrate
from ddp_byz.training.worker_data import WorkerData
from tests.training import toys

SETTINGS = toys.COHORTS | {"workers": 24, "byzantine": 7, "dataset": f"{__name__}.framed"}
ROUNDS = 40


def framed(odd: str = "", clients: int = 1):
    """Overlapping blobs in a blank frame. The first clients' own images may be unusual."""
    (inputs, labels), (tests, answers) = toys.blobs(2400)
    noise = 1.5 * torch.randn(2600, 1, 6, 6, generator=torch.Generator().manual_seed(1))
    both = torch.nn.functional.pad(torch.cat([inputs, tests]) + noise, (1, 1, 1, 1))
    data = WorkerData(toys.config(**SETTINGS), labels.numpy())
    own = np.concatenate(data.samples[:clients])
    if odd == "shifted":
        both[own] = both[own].roll(1, -1)
    elif odd == "rotated":
        both[own] = both[own].rot90(1, (-2, -1))
    elif odd == "noisy":
        both[own] += torch.randn(both[own].shape, generator=torch.Generator().manual_seed(2))
    return (both[:2400], labels), (both[2400:], answers)


def calibrated(**settings):
    made = toys.trainer(**SETTINGS | settings)
    calibrate(made)
    return made


def outcome(made):
    """The test loss, the attackers and honest clients removed, and the share of cohorts kept."""
    kept = []
    for number in range(ROUNDS):
        made.apply(step := made.decide(number))
        kept.append(step.decision.verdict.keep.mean())
    return made.evaluate(False)["test_loss"], *made.roster.removal_counts().values(), np.mean(kept)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """A spec that reuses one calibration, which no client's data shapes."""
    path = tmp_path_factory.mktemp("samples") / "calibration.pt"
    torch.save(calibrated().detector.state_dict(), path)
    return f"vae:calibration={path}"


def test_every_sample_is_one_clients_or_the_servers():
    data = toys.trainer(**SETTINGS).data
    assert len(data.server) == 240 and set(data.counts) == {90}
    assert sorted(np.concatenate([*data.samples[:24], *data.server_halves()])) == [*range(2400)]


def test_the_calibration_sees_no_clients_sample(detector):
    spoilt = calibrated(dataset=f"{__name__}.framed:odd=rotated,clients=24").detector
    usual = calibrated(detector=detector).detector
    assert spoilt.gate == usual.gate and spoilt.regret_limit == usual.regret_limit


def test_a_server_with_too_few_samples_says_so():
    with pytest.raises(InputError, match="--server-share leaves the server 0 samples"):
        toys.trainer(**SETTINGS, server_share=0.001)


@pytest.mark.parametrize("odd", ["shifted", "rotated", "noisy"])
def test_an_honest_client_with_unusual_data_stays(detector, odd):
    settings = {"detector": detector, "dataset": f"{__name__}.framed:odd={odd}"}
    assert outcome(calibrated(**settings))[1:3] == (0, 0)
    assert outcome(calibrated(**settings, attack="gaussian"))[1:3] == (7, 0)


@pytest.mark.parametrize("attack", ["mimic:start=30", "label_flip:start=30"])
def test_most_of_an_attacks_harm_is_kept_out(detector, attack):
    clean, _, _, kept = outcome(calibrated(detector=detector))
    defended, _, honest, _ = outcome(calibrated(detector=detector, attack=attack))
    undefended, *_ = outcome(calibrated(defense="none", attack=attack))
    assert kept > 0.95 and honest == 0
    assert defended - clean < (undefended - clean) / 2
