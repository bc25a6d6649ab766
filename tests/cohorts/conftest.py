import pytest

from ddp_byz.cohorts import make_detector
from tests.cohorts.cohort_world import clean_run, model, through_a_file


@pytest.fixture(scope="session")
def calibration():
    detector = make_detector("vae", model())
    detector.calibrate(clean_run)
    return detector.state_dict()


@pytest.fixture
def detector(calibration):
    detector = make_detector("vae", model())
    detector.load_state_dict(through_a_file(calibration))
    return detector
