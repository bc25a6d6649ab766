"""A user's module: a tiny dataset, and models that fail in the two ways that a run can."""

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
