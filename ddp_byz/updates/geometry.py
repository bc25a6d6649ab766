"""Inner products of stored rows, from which those of any weighted sums of them follow."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

# Squared distances below this share of the squared norms have lost too many of float64's digits.
CANCELLATION = 1e-6
ROUNDING = 1e-15
OVERFLOW = 1e290  # a larger squared norm leaves no room to add distances
UNDERFLOW = 1e-290  # a smaller one has lost terms, and gives the row no direction


class NonFinite(ArithmeticError):
    """Rows with NaN or Inf were measured. Whoever runs a rule drops them, and runs it again."""

    def __init__(self, ids: np.ndarray) -> None:
        super().__init__(f"{len(ids)} rows are not finite")
        self.ids = ids


def squared_distances(products: np.ndarray) -> np.ndarray:
    squares = products.diagonal()
    return np.maximum(squares[:, None] + squares - 2.0 * products, 0.0)


class Geometry:
    """The Gram matrix of some stored rows, known by their ids.

    It is taken about the origin, which no attacker can move. If most rows prove to lie close
    together and far from it, as model weights do, it is taken again about the most central of
    them, the anchor; the anchor's own place then holds the anchor itself.
    """

    def __init__(self, ids: np.ndarray, gram: Callable[[int | None], np.ndarray]) -> None:
        self.ids, self.anchor, self._key = ids, None, ids.tobytes()
        self._take(gram(None))
        close = self.distances < CANCELLATION * self.gram.diagonal()
        if np.count_nonzero(close) > len(ids) and 2 * close.sum(axis=0).max() > self.finite.sum():
            among_finite = np.median(self.distances[:, self.finite], axis=1)
            self.anchor = int(np.where(self.finite, among_finite, np.inf).argmin())
            self._take(gram(self.anchor))

    def _take(self, gram: np.ndarray) -> None:
        self.finite = gram.diagonal() < OVERFLOW
        self.all_finite = np.count_nonzero(self.finite) == len(gram)
        if not self.all_finite:
            gram[~self.finite] = gram[:, ~self.finite] = 0
        self.gram = self._offsets = gram
        if self.anchor is not None:
            self._offsets = gram.copy()
            self._offsets[self.anchor] = self._offsets[:, self.anchor] = 0
        self.distances = squared_distances(self._offsets)

    def covers(self, ids: np.ndarray) -> bool:
        return self._is_all(ids) or self._place_of.keys() >= set(ids.tolist())

    def squared_distances(self, ids: np.ndarray, mix: np.ndarray | None) -> np.ndarray:
        if mix is None:
            return self._part(self.distances, ids)
        return squared_distances(self.products(ids, mix, relative=True))

    def products(self, ids: np.ndarray, mix: np.ndarray | None, relative: bool) -> np.ndarray:
        """Inner products of `mix @ rows`: about the origin or, if `relative`, any point near."""
        if mix is None and (relative or self.anchor is None):
            return self._part(self._offsets, ids)
        weights = self._coordinates(ids, np.eye(len(ids)) if mix is None else mix, relative)
        products = weights.dot(self.gram).dot(weights.T)
        products = (products + products.T) / 2
        products.flat[:: len(products) + 1] += self._doubt(weights)
        return products

    def squared_norms(self, ids: np.ndarray, mix: np.ndarray | None) -> np.ndarray:
        if mix is None:
            return self.products(ids, None, relative=False).diagonal()
        weights = self._coordinates(ids, mix, relative=False)
        squares = (weights.dot(self.gram) * weights).sum(axis=1)
        return np.maximum(squares, 0.0) + self._doubt(weights)

    def _doubt(self, weights: np.ndarray) -> np.ndarray:
        """The rounding error of a squared norm, added so that huge rows cannot cancel to hide."""
        return ROUNDING * np.square(np.abs(weights).dot(self._lengths))

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.sqrt(self.gram.diagonal())

    def _is_all(self, ids: np.ndarray) -> bool:
        return ids.tobytes() == self._key

    @cached_property
    def _place_of(self) -> dict[int, int]:
        return {row: place for place, row in enumerate(self.ids.tolist())}

    def _places(self, ids: np.ndarray) -> np.ndarray:
        return np.array([self._place_of[row] for row in ids.tolist()], dtype=np.intp)

    def _part(self, matrix: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if self.all_finite and self._is_all(ids):
            return matrix.copy()
        places = self._places(ids)
        if not self.all_finite and not self.finite[places].all():
            raise NonFinite(self.ids[~self.finite])
        return matrix.take(places, axis=0).take(places, axis=1)

    def _coordinates(self, ids: np.ndarray, mix: np.ndarray, relative: bool) -> np.ndarray:
        """Weights on the rows `ids`, as weights on the vectors whose Gram matrix this holds."""
        weights = mix
        if self.anchor is not None or not self._is_all(ids):
            weights = np.zeros((len(mix), len(self.ids)))
            np.add.at(weights.T, self._places(ids), mix.T)
        if not self.all_finite and weights[:, ~self.finite].any():
            raise NonFinite(self.ids[~self.finite])
        if self.anchor is not None:
            sums = mix.sum(axis=1)
            weights[:, self.anchor] = sums - np.median(sums) if relative else sums
        return weights
