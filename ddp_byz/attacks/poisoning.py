"""Attackers who train honestly on spoilt data.

Bagdasaryan, Veit, Hua, Estrin and Shmatikov 2020 (the boosted backdoor).
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch

from ddp_byz.attacks.base import Corruption, DataFacts
from ddp_byz.common.ranges import Finite, Natural, Range
from ddp_byz.errors import InputError
from ddp_byz.updates import Updates

SIDE = 4  # of the trigger, in pixels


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
    trigger: Literal["corner", "center"] = "corner"
    boost: Finite = 1.0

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
        """Draw the trigger in place: a white corner, or a checkerboard in the middle."""
        Range(below=facts.classes).check("backdoor:target", self.target)
        if images.ndim < 3 or min(images.shape[-2:]) < SIDE:
            raise InputError(
                f"backdoor needs images, not inputs of shape {tuple(images.shape[1:])}."
            )
        if self.trigger == "corner":
            images[..., -SIDE:, -SIDE:] = facts.highest
        else:
            top, left = ((size - SIDE) // 2 for size in images.shape[-2:])
            patch = images[..., top : top + SIDE, left : left + SIDE].fill_(facts.lowest)
            patch[..., ::2, ::2] = patch[..., 1::2, 1::2] = facts.highest
        return images
