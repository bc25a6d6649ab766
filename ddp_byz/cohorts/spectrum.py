"""The VAE's input: how an update's energy is spread over each layer's input directions.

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

MAX_ROWS, MAX_COLUMNS = 64, 1024  # a larger layer is sampled
BANDS = 12
BAND_ENTRIES = (
    32,
    512,
)  # the least in a band: of the first layer, whose inputs hold still; of others
PROBES = 16  # random directions that stand for a band
FLOOR = 2e-2  # energy below this share of the layer's mean is the luck of a rare input
SURVEYED = 8  # cohorts a round that go into the covariance


class Spectrum:
    """Energies for each parameter tensor: of its bands, of all of it, and of its sum."""

    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        self.shapes = [(shape[0] if shape else 1, math.prod(shape[1:])) for shape in shapes]
        self.layers: list[dict[str, Tensor]] = []
        self.floor = torch.empty(0)

    def fit(self, rounds: Iterable[Round], generator: torch.Generator) -> None:
        self.layers = [
            {"rows": _sample(rows, MAX_ROWS, generator)}
            | {"columns": _sample(columns, MAX_COLUMNS, generator)}
            for rows, columns in self.shapes
        ]
        sums: list[Any] = [0] * len(self.layers)
        seen = 0
        for round in rounds:
            means = round.means[:SURVEYED]
            seen += len(means)
            for index, matrices in enumerate(self._split(means)):
                rows = _crop(matrices, self.layers[index]).flatten(0, 1)
                sums[index] += rows.T @ rows
        floors: list[Tensor] = []
        for layer, total in zip(self.layers, sums, strict=True):
            covariance = total.cpu().double() / (seen * len(layer["rows"]))
            level = covariance.diag().mean().clamp(min=1e-20)
            entries = len(layer["rows"]) * len(covariance)
            bands = min(BANDS, len(covariance), entries // BAND_ENTRIES[bool(floors)])
            layer["probes"] = _probes(covariance / level, max(1, bands), generator).float()
            # A sum is one draw, not a mean of many, so its floor is higher.
            floors.append(level * torch.tensor([FLOOR] * (layer["probes"].shape[1] + 1) + [1]))
        self.floor = torch.cat(floors).float()

    def energies(self, means: Tensor) -> Tensor:
        """(cohorts, features) on the CPU, in units of the floor."""
        found = []
        for layer, matrices in zip(self.layers, self._split(means), strict=True):
            probes = layer["probes"] = layer["probes"].to(means.device)
            bands = (_crop(matrices, layer) @ probes.flatten(1)).unflatten(2, probes.shape[1:])
            flat = matrices.flatten(1)
            whole = torch.stack([torch.linalg.vector_norm(flat, dim=1), flat.sum(1)], 1)
            found += [bands.square().mean((1, 3)), whole.square() / flat.shape[1]]
        return torch.cat(found, 1).cpu() / self.floor

    def _split(self, means: Tensor) -> list[Tensor]:
        parts = means.float().split([rows * columns for rows, columns in self.shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]


def _sample(count: int, limit: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(count, generator=generator)[:limit].sort().values


def _crop(matrices: Tensor, layer: dict[str, Tensor]) -> Tensor:
    for dim, kept in enumerate((layer["rows"], layer["columns"]), 1):
        if len(kept) < matrices.shape[dim]:
            matrices = matrices.index_select(dim, kept.to(matrices.device))
    return matrices.contiguous()


def _probes(covariance: Tensor, bands: int, generator: torch.Generator) -> Tensor:
    """(columns, bands, probes): random mixtures of each band's eigenvectors, weighted alike."""
    values, vectors = torch.linalg.eigh(covariance)
    width = min(PROBES, len(values) // bands)
    probes = []
    for energy, band in zip(
        (values + FLOOR).tensor_split(bands), vectors.tensor_split(bands, 1), strict=True
    ):
        # Drawn in the layer's own coordinates: rounding can rotate eigenvectors within a band.
        mixture = torch.randn(len(band), width, generator=generator, dtype=band.dtype)
        mixture = torch.linalg.qr(band.T @ mixture).Q
        probes.append(band * (energy.median() / energy).sqrt() @ mixture)
    return torch.stack(probes, 1)
