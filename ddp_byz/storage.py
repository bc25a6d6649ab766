"""Where the rows behind `Updates` live: this process's columns, their kernels and their geometry."""

import copy
from typing import NamedTuple

import numpy as np
import torch

from ddp_byz import kernels
from ddp_byz.geometry import OVERFLOW, Geometry, NonFinite


class Shard:
    """The columns `start` to `stop` of d that this process holds. By default, all of them."""

    def __init__(self, d: int, start: int = 0, stop: int | None = None) -> None:
        self.d, self.start, self.stop = d, start, d if stop is None else stop

    def sum(self, partial: np.ndarray) -> np.ndarray:
        """The sum over all shards, the same on each."""
        return partial

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """All columns of a matrix of which each shard holds its own."""
        return local

    def part(self, d: int, start: int, stop: int) -> "Shard":
        """The same ranks' shard of a choice of d columns."""
        part = copy.copy(self)
        part.d, part.start, part.stop = d, start, stop
        return part


class Stored(NamedTuple):
    """Rows in memory. Unlike addresses, their ids are the same on every shard."""

    ids: np.ndarray
    rows: kernels.Rows

    def take(self, index: np.ndarray | slice) -> "Stored":
        return Stored(self.ids[index], kernels.Rows(self.rows.addresses[index], *self.rows[1:]))


def union(parts: list[Stored]) -> Stored:
    """The rows of all parts, in order, repeats included."""
    addresses = np.concatenate([part.rows.addresses for part in parts])
    owners = {id(owner): owner for part in parts for owner in part.rows.owners}
    rows = kernels.Rows(addresses, tuple(owners.values()), *parts[0].rows[2:])
    return Stored(np.concatenate([part.ids for part in parts]), rows)


class Storage:
    """What the `Updates` of one step share. Every pass over the data starts here."""

    def __init__(self, shard: Shard, dtype: torch.dtype, device: torch.device) -> None:
        self.shard, self.dtype, self.device = shard, dtype, device
        self.width = shard.stop - shard.start
        # With more ranks than columns, a shard is empty: the reference does nothing, safely.
        self.kernels = kernels.backend(device.type if self.width else "reference")
        self.known_geometry: Geometry | None = None
        self.adopted: dict[int, tuple[torch.Tensor, Stored]] = {}
        self._next_id = 0

    def store(self, addresses: np.ndarray, owners: tuple[torch.Tensor, ...]) -> Stored:
        ids = np.arange(self._next_id, self._next_id + len(addresses))
        self._next_id += len(ids)
        return Stored(ids, kernels.Rows(addresses, owners, self.width, self.dtype, self.device))

    def store_matrix(self, matrix: torch.Tensor) -> Stored:
        return self.store(kernels.addresses_of(matrix), (matrix,))

    def knows(self, stored: Stored) -> bool:
        return self.known_geometry is not None and self.known_geometry.covers(stored.ids)

    def geometry(self, stored: Stored) -> Geometry:
        if self.known_geometry is None or not self.known_geometry.covers(stored.ids):
            self.known_geometry = Geometry(
                stored.ids, lambda anchor: self.shard.sum(self.kernels.gram(stored.rows, anchor))
            )
        return self.known_geometry

    def measure(self, stored: Stored) -> np.ndarray:
        measures = self.shard.sum(self.kernels.measure(stored.rows))
        if not (finite := measures[0] < OVERFLOW).all():
            raise NonFinite(stored.ids[~finite])
        return measures

    def columns(self, stored: Stored, which: range | np.ndarray) -> tuple["Storage", Stored]:
        """Some columns of the rows, in a storage of their own but under the same ids."""
        ends, rows = [self.shard.start, self.shard.stop], stored.rows
        if isinstance(which, range):
            first, last = (np.clip(ends, which.start, which.stop) - which.start).tolist()
            start = which.start + first - ends[0] if last > first else 0
            rows = rows.columns(start, start + last - first)
        else:
            first, last = which.searchsorted(ends).tolist()
            rows = rows.gather(which[first:last] - ends[0])
        storage = Storage(self.shard.part(len(which), first, last), self.dtype, self.device)
        storage._next_id = self._next_id
        return storage, Stored(stored.ids, rows)
