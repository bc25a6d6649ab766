"""A user's module: tiny datasets, and models that fail in the two ways that a run can."""

import os
import signal

import numpy as np


def blobs():
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 3
    inputs = (rng.normal(size=(600, 3)) + 3 * np.eye(3)[labels]).astype(np.float32)
    return (inputs[:400], labels[:400]), (inputs[400:], labels[400:])


def raises():
    raise RuntimeError("no such layer")


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


def stored(data_dir):
    """The blobs, with the labels that `data_dir` holds."""
    (inputs, _), test = blobs()
    return (inputs, np.load(data_dir / "labels.npy")), test


def store(folder, shift):
    """Labels for `stored`. Unless `shift` is 0, all of them are wrong."""
    folder.mkdir(exist_ok=True)
    np.save(folder / "labels.npy", (np.arange(400) + shift) % 3)
    return str(folder)
