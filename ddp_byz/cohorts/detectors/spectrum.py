"""The VAE's input: how an update's energy is spread over the model's layers and input directions.

A gradient's rows are sums of the layer's inputs, so honest updates stay in the directions that
honest data takes. Noise, a negated model and a backdoor's trigger do not. Energy in bands of the
clean covariance's eigenvectors shows that, and hardly depends on which classes a client holds.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ddp_byz.cohorts.rounds import Round

MAX_COLUMNS, MAX_ENTRIES = 1024, 2**17  # a larger layer is sampled
BANDS = 12
PROBES = 16  # random directions that stand for a band
FLOOR = 0.02  # energy below this share of a layer's usual level is the luck of a rare input
SURVEYED = 8  # cohorts a round that go into the covariance
TINY = 1e-20


class Spectrum:
    """The energy of each tensor, of each band, and of the last layer's sums.

    Under a softmax those sums are 0, unless an update was forged coordinate by coordinate.
    """

    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        self.sizes = [math.prod(shape) for shape in shapes]
        self.widths = _input_widths(shapes)
        bands = sum(min(BANDS, width) for width in self.widths.values())
        self.features = len(shapes) + len(shapes[-2:]) + bands
        self.samples: dict[int, list[Tensor]] = {}  # a banded tensor's rows and columns
        self.probes: dict[int, Tensor] = {}
        self.levels = torch.ones(len(shapes))  # each tensor's usual energy

    def fit(self, rounds: Iterable[Round], generator: torch.Generator) -> None:
        for index, width in self.widths.items():
            columns = _sample(width, MAX_COLUMNS, generator)
            rows = _sample(self.sizes[index] // width, MAX_ENTRIES // len(columns), generator)
            self.samples[index] = [rows, columns]
        sums: dict[int, Any] = dict.fromkeys(self.widths, 0)
        levels = []
        for round in rounds:
            tensors = round.means[:SURVEYED].float().split(self.sizes, 1)
            levels.append(torch.stack([_energy(tensor) for tensor in tensors], 1).clamp(min=TINY))
            for index in self.widths:
                # Each cohort counts alike: a few unstable rounds can hold nearly all the energy.
                scale = levels[-1][:, index, None, None].rsqrt()
                rows = (scale * self._matrices(tensors, index)).flatten(0, 1)
                sums[index] += rows.T @ rows
        self.levels = torch.cat(levels).median(0).values.cpu()
        self.probes = {index: _probes(total.cpu(), generator) for index, total in sums.items()}

    def energies(self, means: Tensor) -> Tensor:
        """(cohorts, features) on the CPU, each in units of its floor."""
        tensors, levels = means.float().split(self.sizes, 1), self.levels.tolist()
        pairs = list(zip(tensors, levels, strict=True))
        found = [_energy(tensor) / (FLOOR * level) for tensor, level in pairs]
        # A sum is one draw and not a mean of many, so its floor is higher.
        found += [tensor.sum(1) ** 2 / (tensor.shape[1] * level) for tensor, level in pairs[-2:]]
        for index in self.widths:
            probes = self.probes[index] = self.probes[index].to(means.device)
            bands = torch.tensordot(self._matrices(tensors, index), probes, 1)
            found += (bands.square().mean((1, 3)) / (FLOOR * levels[index])).unbind(1)
        return torch.stack(found, 1).cpu()

    def _matrices(self, tensors: Sequence[Tensor], index: int) -> Tensor:
        matrices = tensors[index].unflatten(1, (-1, self.widths[index]))
        for dim, kept in enumerate(self.samples[index], 1):
            if len(kept) < matrices.shape[dim]:
                matrices = matrices.index_select(dim, kept.to(matrices.device))
        return matrices

    def state_dict(self) -> dict[str, Any]:
        probes = {index: probes.cpu() for index, probes in self.probes.items()}
        return {"samples": self.samples, "probes": probes, "levels": self.levels}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples, self.probes = state["samples"], dict(state["probes"])
        self.levels = state["levels"]


def _input_widths(shapes: Sequence[Sequence[int]]) -> dict[int, int]:
    """The tensors whose input directions mean the same in every run, and how many there are.

    They are the first layer, and a dense layer after a convolution, whose directions are the
    image's positions. What a hidden unit or a channel means changes from run to run.
    """
    widths: dict[int, int] = {}
    previous: Sequence[int] = ()
    for index, shape in enumerate(shapes):
        if len(shape) < 2:
            continue
        if not previous:
            widths[index] = math.prod(shape[1:])
        elif len(shape) == 2 < len(previous) and shape[1] % previous[0] == 0:
            widths[index] = shape[1] // previous[0]
        previous = shape
    return widths


def _energy(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1) ** 2 / rows.shape[1]


def _sample(count: int, limit: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(count, generator=generator)[:limit].sort().values


def _probes(covariance: Tensor, generator: torch.Generator) -> Tensor:
    """(columns, bands, probes): random mixtures of each band's eigenvectors, weighted alike."""
    values, vectors = torch.linalg.eigh(covariance.double())
    values = values / values.mean().clamp(min=TINY) + FLOOR
    bands = min(BANDS, len(values))
    width = min(PROBES, len(values) // bands)
    probes = []
    for energy, band in zip(
        values.tensor_split(bands), vectors.tensor_split(bands, 1), strict=True
    ):
        # Drawn in the layer's own coordinates: rounding can rotate eigenvectors within a band.
        mixture = torch.randn(len(band), width, generator=generator, dtype=band.dtype)
        mixture = torch.linalg.qr(band.T @ mixture).Q
        probes.append(band * (energy.median() / energy).sqrt() @ mixture)
    return torch.stack(probes, 1).float()
