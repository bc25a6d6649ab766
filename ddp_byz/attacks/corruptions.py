"""Attackers who spoil their own update, and hardware that does.

Gouge 2025, "Securing Multi-Layer Federated Learning" (sign flipping, additive noise).
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from ddp_byz.attacks.base import Corruption
from ddp_byz.common.ranges import Count, Finite, NonNegative
from ddp_byz.rules.context import Context
from ddp_byz.updates import Updates


@dataclass(kw_only=True)
class SignFlip(Corruption):
    """Minus `scale` times its gradient or, with local steps, its model (or only the change)."""

    scale: Finite = 1.0
    of: Literal["model", "delta"] = "model"

    def corrupt(self, own: Updates) -> Updates:
        if not self.context.local_training or self.of == "delta":
            return -self.scale * own
        model = _model(own, self.context)
        return model + self.scale * (model - own)  # a row is the model less the one sent


@dataclass(kw_only=True)
class Noise(Corruption):
    """What it would have sent, plus noise of a `share` of that vector's RMS, or of `std`."""

    share: NonNegative = 0.3
    std: NonNegative | None = None

    def corrupt(self, own: Updates) -> Updates:
        own = own.stored()
        if self.std is not None:
            return own + self.std * own.noise(self.seeds())
        origin = _model(own, self.context) if self.context.local_training else own.zeros()
        return own + self.share * own.distances_to(origin) / own.d**0.5 * own.noise(self.seeds())


@dataclass(kw_only=True)
class Gaussian(Corruption):
    """Pure noise."""

    std: NonNegative = 1.0
    reads_own = False

    def corrupt(self, own: Updates) -> Updates:
        noise = own.noise(self.seeds())
        return noise if self.std == 1 else self.std * noise


class Absent(Corruption):
    """Nothing: its row is left out, and f falls with it. No defence can do better than this."""

    reads_own = False


class NaN(Corruption):
    """NaN in every coordinate."""

    reads_own = False

    def corrupt(self, own: Updates) -> Updates:
        return own.full(torch.nan, len(own))


class Inf(Corruption):
    """Infinity in every coordinate."""

    reads_own = False

    def corrupt(self, own: Updates) -> Updates:
        return own.full(torch.inf, len(own))


@dataclass(kw_only=True)
class BitFlip(Corruption):
    """Its own update, with the top bit of the exponent flipped in `count` coordinates."""

    count: Count = 8

    def corrupt(self, own: Updates) -> Updates:
        draws = (np.random.default_rng(seed) for seed in self.seeds())
        hits = (draw.choice(own.d, min(self.count, own.d), replace=False) for draw in draws)
        return own.stored().stack(*map(own.indicator, hits)).map_columns(_flip_where_marked)


def _model(own: Updates, context: Context) -> Updates:
    assert context.model is not None
    return own.adopt(context.model)


def _flip_where_marked(rows: torch.Tensor) -> torch.Tensor:
    values, marks = rows.chunk(2)
    bits = 8 * rows.element_size()
    integer = getattr(torch, f"int{bits}")
    return (values.view(integer) ^ (marks.to(integer) << bits - 2)).view(rows.dtype)
