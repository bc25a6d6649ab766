import numpy as np
import pytest
import torch
from torch import nn

from ddp_byz.cohorts import Round, calibrated, make_detector
from ddp_byz.cohorts.detectors.cache import LENGTH_SETTINGS
from ddp_byz.errors import InputError
from tests.cohorts.cohort_world import ATTACKERS, World, clean_run, model

QUICK = "vae:steps=5"


class Norm:
    def __init__(self, model, power: float = 1):
        self.power = power

    def score(self, round):
        return round.means.norm(dim=1) ** self.power


class Signed(Norm):
    def score(self, round):
        return round.means[:, 0]


class Forgetful(Norm):
    def fit(self, clean_run):
        pass


def never(index):
    raise AssertionError("calibrated again")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ddp_byz"


def zeroed(file):
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2 : len(contents) // 2 + 64] = bytes(64)
    return contents


def losses(detector):
    return detector.examine(World(1, "noise").round()).losses.tolist()


def test_alignment_is_one_less_twice_the_share_of_reversed_updates(detector):
    world, errors = World(1, "reversed"), []
    for _ in range(10):
        round = world.round()
        share = np.array([np.isin(cohort, ATTACKERS).mean() for cohort in round.cohorts])
        errors += [*(detector.examine(round).alignment - (1 - 2 * share))]
    assert np.sqrt(np.mean(np.square(errors))) < 0.2


def test_alignment_is_not_trusted_beyond_the_calibration(detector):
    *_, last = clean_run(9)
    assert np.isnan(detector.examine(last._replace(weights=3 * last.weights)).alignment).all()


def test_calibration_neither_uses_nor_moves_the_global_generator():
    found = []
    for seed in (1, 2):
        detector = make_detector(QUICK, model())
        state = torch.manual_seed(seed).get_state()
        with torch.no_grad():
            detector.calibrate(clean_run)
        found.append(losses(detector))
        assert torch.equal(torch.get_rng_state(), state)
    assert found[0] == found[1]


def test_features_come_from_layers_of_any_shape():
    layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(1100, 70), nn.PReLU())
    layers.scale, layers.frozen = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(5), False)
    width = sum(p.numel() for p in layers.parameters() if p.requires_grad)
    generator = torch.Generator().manual_seed(0)

    def run(index):
        for step in range(10):
            means = torch.randn(4, width, generator=generator)
            means[:, 0] = 0  # `scale` gets no gradient
            yield Round(step, means, np.split(np.arange(8), 4), torch.zeros(width), 0.1)

    detector = make_detector(QUICK, layers)
    detector.calibrate(run)
    round = next(run(0))
    round.means[2, 1:19] += 1000  # the convolution alone
    assert (detector.examine(round).excess > 1).tolist() == [False, False, True, False]


def test_a_users_detector_needs_only_a_score(cache):
    detector = make_detector(f"{__name__}.Norm:power=2", model())
    calibrated(detector, {}, clean_run)
    round = World(1, "negated_model").round()
    found = detector.examine(round)
    assert found.losses == pytest.approx(round.means.square().sum(1).numpy())
    assert (found.excess > 1).tolist() == [np.isin(c, ATTACKERS).any() for c in round.cohorts]
    assert not cache.exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"{__name__}.Signed", "a loss of 0 or more to each of the 8 cohorts"),
        (f"{__name__}.Forgetful", "a method state_dict"),
        (f"{__name__}.never:index=0", "a method score"),
        ("vae:latent=0", "vae:latent must be at least 1"),
        ("vae:hiden=3", "Did you mean 'hidden'"),
    ],
)
def test_bad_detectors_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        make_detector(spec, model()).calibrate(clean_run)


def test_a_clean_run_that_diverges_names_the_flag():
    def diverging(index):
        return (r._replace(means=r.means / (r.step - 3)) for r in clean_run(index))

    with pytest.raises(InputError, match=r"round 3 .* Lower --lr"):
        make_detector(QUICK, model()).calibrate(diverging)


def test_the_cache_is_keyed_by_the_settings_and_mends_a_damaged_file(cache):
    first, second = make_detector(QUICK, model()), make_detector(QUICK, model())
    calibrated(first, {"lr": 0.1, "seed": 0}, clean_run)
    calibrated(second, {"seed": 0, "lr": 0.1}, never)
    assert losses(second) == losses(first)
    with pytest.raises(AssertionError, match="calibrated again"):
        calibrated(second, {"lr": 0.1, "seed": 1}, never)

    (file,) = cache.iterdir()
    for damaged in (file.read_bytes()[:100], zeroed(file)):
        file.write_bytes(damaged)
        calibrated(second, {"lr": 0.1, "seed": 0}, clean_run)
        assert file.read_bytes() != damaged
        calibrated(second, {"lr": 0.1, "seed": 0}, never)
        assert losses(second) == losses(first)


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    cache.write_text("a file where the folder should be")
    detector = make_detector(QUICK, model())
    calibrated(detector, {}, clean_run)
    assert max(losses(detector)) > 0


def test_a_named_calibration_is_used_if_it_fits(calibration, detector, tmp_path):
    file = tmp_path / "saved.pt"
    torch.save(calibration | {"settings": dict.fromkeys(LENGTH_SETTINGS)}, file)
    named = make_detector(f"vae:calibration={file}", model())
    calibrated(named, {}, never)
    assert losses(named) == losses(detector)

    (tmp_path / "zeroed.pt").write_bytes(zeroed(file))
    torch.save({"weights": 1}, tmp_path / "other.pt")
    for spec, inputs, message in [
        (f"vae:calibration={file}", 7, r"another --model: its layer 0.weight is \[4, 40\].*4, 7"),
        (f"vae:latent=2,calibration={file}", 40, "is for --detector vae, not vae:latent=2"),
        (f"vae:calibration={tmp_path}/missing.pt", 40, "missing.pt: No such file"),
        (f"vae:calibration={tmp_path}/other.pt", 40, "other.pt is not a calibration"),
        (f"vae:calibration={tmp_path}/zeroed.pt", 40, "zeroed.pt is damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            calibrated(make_detector(spec, model(inputs)), {}, never)


def test_a_named_calibration_gets_new_thresholds_for_another_rate(cache, tmp_path):
    def faster(index):
        return (round._replace(means=10 * round.means) for round in clean_run(index))

    first = make_detector(QUICK, model())
    calibrated(first, {"lr": 0.05}, clean_run)
    torch.save(first.state_dict(), file := tmp_path / "saved.pt")
    second = make_detector(f"{QUICK},calibration={file}", model())
    calibrated(second, {"lr": 0.5}, faster)
    round = next(faster(9))
    assert (first.examine(round).excess > 1).all() and (second.examine(round).excess < 1).all()
    assert losses(second) == losses(first)
