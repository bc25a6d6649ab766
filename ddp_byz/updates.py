"""`Updates`: the n x d matrix as rules and attacks see it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from ddp_byz import seeds
from ddp_byz.geometry import NonFinite
from ddp_byz.kernels import addresses_of
from ddp_byz.storage import Shard, Storage, Stored, union

Weights = np.ndarray | Sequence[float]
ALL_PAIRS_ROWS = 12  # up to here, all inner products cost no more than the norms alone
CHUNK_VALUES = 1 << 20
NOISE_COLUMNS = 1 << 21  # noise is drawn in blocks, so that a shard draws little but its own


class Updates:
    """n rows of d numbers, each a weighted sum of rows in memory.

    Indexing, `+`, `-`, `*` and `weights @ updates` change only the weights, and never touch the
    data. Measures such as `squared_distances` share one pass, and come back as float64 arrays.
    Column statistics such as `median` take one pass each. A single row is `Updates` with n = 1.
    """

    __slots__ = ("_computed", "_mix", "_storage", "_stored", "workers")
    __array_ufunc__ = None  # so that `array @ updates` and `array * updates` come here

    def __init__(
        self,
        storage: Storage,
        stored: Stored,
        mix: np.ndarray | None = None,
        workers: np.ndarray | None = None,
    ) -> None:
        self._storage, self._stored, self._mix = storage, stored, mix
        self._computed: torch.Tensor | None = None  # these rows, if no one else holds them
        self.workers = workers  # whose each row is; None where rows have no one owner

    @classmethod
    def of(
        cls, parts: Sequence[torch.Tensor], shard: Shard | None = None, workers: Any = None
    ) -> "Updates":
        """Rows of matrices, or single rows, with contiguous columns. Nothing is copied."""
        first = parts[0]
        storage = Storage(shard or Shard(first.shape[-1]), first.dtype, first.device)
        if first.ndim == 1:
            addresses = np.array([row.data_ptr() for row in parts], dtype=np.int64)
        elif len(parts) == 1:
            addresses = addresses_of(first)
        else:
            addresses = np.concatenate([addresses_of(part) for part in parts])
        stored = storage.store(addresses, tuple(parts))
        return cls(storage, stored, None, stored.ids if workers is None else workers)

    def __len__(self) -> int:
        return len(self._stored.ids if self._mix is None else self._mix)

    def __repr__(self) -> str:
        return f"Updates(n={len(self)}, d={self.d})"

    @property
    def d(self) -> int:
        return self._storage.shard.d

    # Weighted sums, which make no pass.

    def __getitem__(self, index: Any) -> "Updates":
        if not isinstance(index, slice):
            index = np.array(index, ndmin=1)
        workers = None if self.workers is None else self.workers[index]
        if self._mix is None:
            return Updates(self._storage, self._stored.take(index), None, workers)
        return Updates(self._storage, self._stored, self._mix[index], workers)

    def __rmatmul__(self, weights: Weights) -> "Updates":
        weights = np.array(weights, dtype=np.float64, ndmin=2)
        if weights.shape[1] != len(self):
            raise ValueError(f"{len(self)} rows cannot take weights of shape {weights.shape}.")
        mix = weights if self._mix is None else weights @ self._mix
        return Updates(self._storage, self._stored, mix)

    def __mul__(self, factor: float | Weights) -> "Updates":
        """Scale by one number, or by one for each row."""
        mix = np.asarray(factor).reshape(-1, 1) * self._weights()
        return Updates(self._storage, self._stored, mix, self._workers_if(len(mix)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Weights) -> "Updates":
        return self * (1 / np.asarray(divisor))

    def __neg__(self) -> "Updates":
        return self * -1.0

    def __add__(self, other: "Updates") -> "Updates":
        """Row by row; a single row is added to all."""
        stored, (mine, theirs) = _on_common_rows([self, other])
        mix = mine + theirs
        return Updates(self._storage, stored, mix, self._workers_if(len(mix)))

    def __sub__(self, other: "Updates") -> "Updates":
        return self + -other

    def mean(self, weights: Weights | None = None) -> "Updates":
        if weights is None:
            return np.full(len(self), 1 / len(self)) @ self
        return np.divide(weights, np.sum(weights)) @ self

    def zeros(self) -> "Updates":
        """One row of zeros."""
        return np.zeros(len(self)) @ self

    def repeat(self, times: int) -> "Updates":
        return self[np.arange(len(self)).repeat(times)]

    def stack(self, *below: "Updates") -> "Updates":
        parts = [self, *below]
        if all(part._mix is None for part in parts):
            return Updates(self._storage, union([part._stored for part in parts]))
        stored, mixes = _on_common_rows(parts)
        return Updates(self._storage, stored, np.concatenate(mixes))

    def aligned_with(self, other: "Updates") -> tuple["Updates", "Updates"]:
        """Both, as sums of the same stored rows: quicker to add, if that is done many times."""
        stored, (mine, theirs) = _on_common_rows([self, other])
        storage = self._storage
        return Updates(storage, stored, mine, self.workers), Updates(storage, stored, theirs)

    def sent_by(self, workers: np.ndarray | None) -> "Updates":
        return Updates(self._storage, self._stored, self._mix, workers)

    def weights_on(self, rows: "Updates") -> np.ndarray | None:
        """This row's weight on each of the given stored rows; None if it is no sum of them."""
        uses = self._stored.ids[:, None] == rows._stored.ids
        return self._weights()[0] @ uses if uses.any() else None

    def spoilt_by(self, error: NonFinite) -> np.ndarray:
        """Which rows draw on the stored rows that were found not to be finite."""
        spoilt = np.isin(self._stored.ids, error.ids)
        return spoilt if self._mix is None else self._mix[:, spoilt].any(axis=1)

    # Geometry.

    def squared_distances(self) -> np.ndarray:
        return self._storage.geometry(self._stored).squared_distances(self._stored.ids, self._mix)

    def distances(self) -> np.ndarray:
        return np.sqrt(self.squared_distances())

    def inner_products(self, about: int | None = None) -> np.ndarray:
        """All <x_i - c, x_j - c>, with c the origin or the row `about`."""
        geometry = self._storage.geometry(self._stored)
        products = geometry.products(self._stored.ids, self._mix, relative=about is not None)
        if about is None:
            return products
        products -= products[about].copy()
        return products - products[:, about, None]

    def norms(self) -> np.ndarray:
        if self._mix is None and len(self) > ALL_PAIRS_ROWS and not self._measured():
            return np.sqrt(self._storage.measure(self._stored)[0])
        geometry = self._storage.geometry(self._stored)
        return np.sqrt(geometry.squared_norms(self._stored.ids, self._mix))

    def distances_to(self, point: "Updates") -> np.ndarray:
        if (measures := self._against(point)) is not None:
            return np.sqrt(measures[2, :-1])
        return (self - point).norms()

    def cosines(self, point: "Updates") -> np.ndarray:
        """Each row's cosine with a row; zero where either is zero."""
        if (measures := self._against(point)) is None:
            products = self.stack(point).inner_products()
            measures = np.stack([products.diagonal(), products[-1]])
        norms = np.sqrt(measures[0])
        return measures[1, :-1] / np.maximum(norms[:-1] * norms[-1], np.finfo(float).tiny)

    def _measured(self, *others: "Updates") -> bool:
        return all(self._storage.knows(part._stored) for part in (self, *others))

    def _against(self, point: "Updates") -> np.ndarray | None:
        """Measure against one row in time linear in n; None where the geometry is cheaper."""
        is_sum = point._mix is not None and point._mix.any()
        if self._mix is not None or self._measured(point) or (is_sum and len(self) <= 128):
            return None
        if point._mix is not None and not is_sum:
            squares = self.norms() ** 2
            return np.pad([squares, 0 * squares, squares], [(0, 0), (0, 1)])
        if len(self) < ALL_PAIRS_ROWS and self._storage.known_geometry is None:
            return None
        return self._storage.measure(union([self._stored, point.stored()._stored]))

    # Column statistics. NaN counts as +inf.

    def median(self) -> "Updates":
        return self.trimmed_mean((len(self) - 1) // 2)

    def trimmed_mean(self, trim: int) -> "Updates":
        """Per column, the mean of all but the `trim` lowest and the `trim` highest values."""
        return self._order_mean(len(self) - 2 * trim, nearest=False)

    def mean_nearest_median(self, count: int) -> "Updates":
        return self._order_mean(count, nearest=True)

    def _order_mean(self, count: int, nearest: bool) -> "Updates":
        if not 0 < count <= len(self):
            raise ValueError(f"Cannot keep {count} of {len(self)} values.")
        out = self._stored.rows.empty(1)
        self._storage.kernels.order_mean(self._stored.rows, self._mix, int(count), nearest, out)
        return self._new(out)

    def mean_and_std(self) -> tuple["Updates", "Updates"]:
        """Per column; the deviation divides by n - 1."""
        if self._mix is not None:
            both = self.map_columns(lambda x: torch.stack(torch.std_mean(x, dim=0)[::-1]))
        else:
            out = self._stored.rows.empty(2)
            self._storage.kernels.moments(self._stored.rows, out)
            both = self._new(out)
        return both[0], both[1]

    # Anything else that works column by column, in plain torch on a chunk at a time.

    def map_columns(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Updates":
        """`function` turns (n, k) values into (k,) or (m, k), each column on its own."""
        out = None
        for start, chunk in self._chunks():
            result = torch.atleast_2d(function(chunk))
            out = self._stored.rows.empty(len(result)) if out is None else out
            out[:, start : start + chunk.shape[1]] = result
        assert out is not None
        return self._new(out)

    def sum_columns(self, function: Callable[[torch.Tensor], torch.Tensor]) -> np.ndarray:
        """The sum of what `function` gives for (n, k) chunks that together hold every column."""
        total: Any = sum(function(chunk).double() for _, chunk in self._chunks())
        return self._storage.shard.sum(total.cpu().numpy())

    def columns(self, which: range | np.ndarray) -> "Updates":
        """A run of columns, or some in rising order, to measure. They mix with no other rows."""
        return Updates(*self._storage.columns(self._stored, which), self._mix, self.workers)

    def _chunks(self) -> Iterator[tuple[int, torch.Tensor]]:
        rows, weights = self._stored.rows, self._weights()
        # A GPU needs larger chunks to hide their launches.
        step = max(64, CHUNK_VALUES * (16 if rows.device.type == "cuda" else 1) // len(self))
        for start in range(0, max(1, rows.width), step):
            part = rows.columns(start, min(start + step, rows.width))
            chunk = part.empty(len(self))
            self._storage.kernels.combine(part, weights, chunk)
            yield start, chunk

    # New rows of the same width.

    def full(self, value: float, rows: int = 1) -> "Updates":
        return self._new(self._stored.rows.empty(rows).fill_(value))

    def indicator(self, coordinates: Weights) -> "Updates":
        """One row: ones at the given coordinates, zeros elsewhere."""
        shard, out = self._storage.shard, self._stored.rows.empty(1).zero_()
        out[0, [int(c) - shard.start for c in coordinates if shard.start <= c < shard.stop]] = 1
        return self._new(out)

    def noise(
        self, keys: Sequence[int], kind: Literal["normal", "uniform"] = "normal"
    ) -> "Updates":
        """One row of standard noise for each seed, the same however the columns are shared."""
        shard, out = self._storage.shard, self._stored.rows.empty(len(keys))
        generator = torch.Generator(out.device)
        for first in range(shard.start // NOISE_COLUMNS * NOISE_COLUMNS, shard.stop, NOISE_COLUMNS):
            last = min(first + NOISE_COLUMNS, shard.d)
            start, stop = max(first, shard.start), min(last, shard.stop)
            for key, row in zip(
                keys, out[:, start - shard.start : stop - shard.start], strict=True
            ):
                block = row if stop - start == last - first else out.new_empty(last - first)
                generator.manual_seed(seeds.derive(key, kind, first))
                getattr(block, f"{kind}_")(generator=generator)
                if block is not row:
                    row.copy_(block[start - first : stop - first])
        return self._new(out)

    def adopt(self, tensor: torch.Tensor) -> "Updates":
        """A tensor of d columns, or of this shard's, as rows that can be mixed with these."""
        storage, shard = self._storage, self._storage.shard
        if id(tensor) not in storage.adopted:  # the same tensor keeps its place in the geometry
            matrix = torch.atleast_2d(tensor.detach())
            if matrix.ndim != 2 or matrix.shape[1] not in (shard.d, storage.width):
                raise ValueError(f"Rows of {shard.d} do not fit the shape {tuple(tensor.shape)}.")
            if matrix.shape[1] == shard.d:
                matrix = matrix[:, shard.start : shard.stop]
            matrix = matrix.to(storage.device, storage.dtype).contiguous()
            storage.adopted[id(tensor)] = tensor, storage.store_matrix(matrix)
        return Updates(storage, storage.adopted[id(tensor)][1])

    def _new(self, matrix: torch.Tensor) -> "Updates":
        new = Updates(self._storage, self._storage.store_matrix(matrix))
        new._computed = matrix
        return new

    # Plain tensors.

    def local(self, out: torch.Tensor | None = None) -> torch.Tensor:
        """This process's columns of the rows, as a new matrix or in `out`."""
        if out is None and self._computed is not None:
            return self._computed
        out = self._stored.rows.empty(len(self)) if out is None else out
        self._storage.kernels.combine(self._stored.rows, self._weights(), out)
        return out

    def tensor(self) -> torch.Tensor:
        """The whole (n, d) matrix, as a copy. When sharded, every rank gathers all of it."""
        return self._storage.shard.gather(self.local()).clone()

    def stored(self) -> "Updates":
        """The same rows, computed now: worth a pass for a long sum that is used many times."""
        return self if self._mix is None else self._new(self.local())

    def _weights(self) -> np.ndarray:
        return np.eye(len(self)) if self._mix is None else self._mix

    def _workers_if(self, count: int) -> np.ndarray | None:
        return self.workers if count == len(self) else None


def _on_common_rows(parts: list[Updates]) -> tuple[Stored, list[np.ndarray]]:
    """The stored rows that the parts use, each once, and each part's weights on them."""
    first = parts[0]
    if all(part._stored is first._stored for part in parts):
        return first._stored, [part._weights() for part in parts]
    if any(part._storage is not first._storage for part in parts):
        raise ValueError("These updates come from different steps or columns, and do not mix.")
    stored = union([part._stored for part in parts])
    stored = stored.take(np.unique(stored.ids, return_index=True)[1])
    uses = [(part._stored.ids[:, None] == stored.ids).astype(np.float64) for part in parts]
    return stored, [u if p._mix is None else p._mix @ u for p, u in zip(parts, uses, strict=True)]
