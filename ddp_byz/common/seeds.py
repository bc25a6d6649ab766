"""Randomness keyed by what it is for, so that neither ranks nor restarts change a draw."""

import hashlib

import numpy as np


def derive(seed: int, purpose: str, *keys: int) -> int:
    """A 63-bit seed for one purpose and its keys, such as a worker and a step."""
    text = " ".join(map(str, (seed, purpose, *keys)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, purpose, *keys))
