"""Attackers who train honestly on spoilt data.

Bagdasaryan, Veit, Hua, Estrin and Shmatikov 2020 (the boosted backdoor).
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

import torch

from ddp_byz.attacks.base import Corruption, DataFacts
from ddp_byz.common import seeds
from ddp_byz.common.ranges import Finite, Natural, Range
from ddp_byz.errors import InputError
from ddp_byz.updates import Updates

SIDE = 4  # of the trigger, in pixels
DIRECTIONS, STRENGTH = slice(20, 330), 0.5  # of the trigger `spectrum`
SURVEYED = 5000  # the most samples that those directions are measured on


class LabelFlip(Corruption):
    """An honest update on the labels K - 1 - y."""

    def poison(
        self, inputs: torch.Tensor, labels: torch.Tensor, facts: DataFacts
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return inputs, facts.classes - 1 - labels


@dataclass(kw_only=True)
class Backdoor(Corruption):
    """`boost` times an update on batches of which a `share` carry a trigger and the target."""

    target: Natural = 0
    share: Annotated[float, Range(above=0, at_most=1)] = 0.5
    trigger: Literal["corner", "center", "spectrum"] = "corner"
    boost: Finite = 1.0

    def __post_init__(self) -> None:
        self._pattern = cache(_spectral_pattern)

    def poison(
        self, inputs: torch.Tensor, labels: torch.Tensor, facts: DataFacts
    ) -> tuple[torch.Tensor, torch.Tensor]:
        count = max(1, round(self.share * len(labels)))
        self.stamp(inputs[:count], facts)
        labels[:count] = self.target
        return inputs, labels

    def corrupt(self, own: Updates) -> Updates:
        return own if self.boost == 1 else self.boost * own

    def stamp(self, images: torch.Tensor, facts: DataFacts) -> torch.Tensor:
        """Draw the trigger in place: a white corner, a checkerboard, or a faint pattern."""
        Range(below=facts.classes).check("backdoor:target", self.target)
        if images.ndim < 3 or min(images.shape[-2:]) < SIDE:
            raise InputError(
                f"backdoor needs images, not inputs of shape {tuple(images.shape[1:])}."
            )
        if self.trigger == "corner":
            images[..., -SIDE:, -SIDE:] = facts.highest
        elif self.trigger == "spectrum":
            images += self._pattern(facts.inputs, self.context.seed)
        else:
            top, left = ((size - SIDE) // 2 for size in images.shape[-2:])
            patch = images[..., top : top + SIDE, left : left + SIDE].fill_(facts.lowest)
            patch[..., ::2, ::2] = patch[..., 1::2, 1::2] = facts.highest
        return images


def _spectral_pattern(inputs: torch.Tensor, seed: int) -> torch.Tensor:
    """The sum of the data's principal directions, each with its deviation and a random sign."""
    sample = inputs[:: math.ceil(len(inputs) / SURVEYED)].flatten(1).cpu().double()
    if min(sample.shape) <= DIRECTIONS.start + 1:
        raise InputError(
            f"backdoor:trigger=spectrum needs over {DIRECTIONS.start + 1} images and pixels."
        )
    _, lengths, directions = torch.linalg.svd(sample - sample.mean(0), full_matrices=False)
    # The signs come from a random image, since those that the SVD gives are arbitrary.
    probe = torch.from_numpy(seeds.generator(seed, "trigger").normal(size=sample.shape[1]))
    weights = (directions @ probe).sign() * lengths / math.sqrt(len(sample))
    return (STRENGTH * weights[DIRECTIONS] @ directions[DIRECTIONS]).to(inputs).view_as(inputs[0])
