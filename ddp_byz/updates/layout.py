"""How the d columns of a row are divided: into named layers, and among ranks."""

import copy
import itertools
from collections.abc import Mapping

import numpy as np
import torch


class Layout:
    """Rows of d columns, of which this process holds those from `start` to `stop`.

    This class holds all of them. A sharded exchange subclasses it, so that sums span its ranks.
    """

    def __init__(
        self,
        d: int,
        start: int = 0,
        stop: int | None = None,
        layers: Mapping[str, range] | None = None,
    ) -> None:
        self.d, self.start, self.stop = d, start, d if stop is None else stop
        self.layers = layers or {"all": range(d)}

    @classmethod
    def of_layers(cls, sizes: Mapping[str, int]) -> "Layout":
        """Layers of these sizes, laid end to end."""
        edges = [0, *itertools.accumulate(sizes.values())]
        columns = itertools.starmap(range, itertools.pairwise(edges))
        return Layout(edges[-1], layers=dict(zip(sizes, columns, strict=True)))

    def sum(self, partial: np.ndarray) -> np.ndarray:
        """The sum of what each process found on its own columns, the same on all."""
        return partial

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """All columns of a matrix of which each process holds its own."""
        return local

    def part(self, d: int, start: int, stop: int) -> "Layout":
        """The same processes' layout of a choice of d columns, which form one layer."""
        part = copy.copy(self)
        Layout.__init__(part, d, start, stop)
        return part

    def own(self, columns: np.ndarray) -> np.ndarray:
        """Where this process keeps those of the columns that it holds."""
        return columns[(self.start <= columns) & (columns < self.stop)] - self.start

    def own_run(self, columns: range) -> slice:
        """The same for a run of columns."""
        ends = columns.start, columns.stop
        return slice(*(min(max(end, self.start), self.stop) - self.start for end in ends))
