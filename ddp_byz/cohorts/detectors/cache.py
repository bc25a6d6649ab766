"""Calibrations are kept in the user's cache folder, so that a sweep makes each one once."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from ddp_byz.cohorts.detectors.detector import DETECTORS, Detector
from ddp_byz.cohorts.detectors.formats import FORMAT_VERSION
from ddp_byz.cohorts.rounds import CleanRun
from ddp_byz.common.files import atomic_write
from ddp_byz.errors import InputError

# A calibration serves only runs whose honest updates are as long as its own.
LENGTH_SETTINGS = ("lr", "optimizer", "local_steps", "batch_size", "momentum")


def calibrated(detector: Detector, settings: dict[str, Any], clean_run: CleanRun) -> None:
    """Calibrate a detector, from its named file or the cache if possible.

    `settings` holds whatever the clean runs depend on, the seed of the initial weights included.
    """
    detector.settings = {key: settings[key] for key in LENGTH_SETTINGS if key in settings}
    if detector.file is not None:
        _load(detector, Path(detector.file).expanduser())
    elif detector.spec.partition(":")[0] not in DETECTORS:
        detector.calibrate(clean_run)  # a user's code can change under the same name
    else:
        path = _cache_path(detector, settings)
        try:
            _load(detector, path)
        except InputError:
            detector.calibrate(clean_run)
            _store(detector, path)


def _cache_path(detector: Detector, settings: dict[str, Any]) -> Path:
    key = [FORMAT_VERSION, detector.spec, detector.layers, settings]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()
    folder = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(folder, "ddp_byz", f"calibration-{digest[:24]}.pt")


def _load(detector: Detector, path: Path) -> None:
    try:
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged file can fail in any way
        reason = error.strerror if isinstance(error, OSError) else "it is not one, or is damaged"
        raise InputError(f"Cannot read the calibration {path}: {reason}.") from error
    detector.load_state_dict(state)


def _store(detector: Detector, path: Path) -> None:
    # A run does not need the cache. torch.save reports a full disk as a RuntimeError.
    with contextlib.suppress(OSError, RuntimeError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            torch.save(detector.state_dict(), file)
