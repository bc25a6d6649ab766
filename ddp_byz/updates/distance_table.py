"""Measures of weighted sums of rows, from the rows' float32 distances, wherever those suffice."""

import numpy as np

MOST_GROWTH = 8  # of the table's relative error, where its entries cancel in a result
MOST_PAIRED = 64  # sums; to check all pairs of more costs as much as a pass


class DistanceTable:
    """The squared distances E among some rows and the origin.

    The origin takes the weight that makes a sum's weights add up to zero. Two such sums u and v
    then have the inner product -u E v / 2, whose error is at most |u| E |v| / 2 times the relative
    error of E. Each method takes weights on the rows, and gives None if that is too much.
    """

    def __init__(self, table: np.ndarray) -> None:
        self._halves = np.zeros((len(table) + 1,) * 2)
        self._halves[:-1, :-1] = table / 2
        self._halves[-1, :-1] = self._halves[:-1, -1] = table.diagonal() / 2
        np.fill_diagonal(self._halves, 0)

    def products(self, weights: np.ndarray) -> np.ndarray | None:
        weights = _with_origin(weights)
        sizes = np.abs(weights)
        products = weights.dot(self._halves).dot(weights.T)
        errors = sizes.dot(self._halves).dot(sizes.T)
        apart = errors.diagonal() > 0  # the other sums are exactly zero
        both = apart[:, None] & apart
        lengths = np.sqrt(np.maximum(-products.diagonal(), 0))
        if np.count_nonzero(errors * both > MOST_GROWTH * lengths[:, None] * lengths):
            return None
        return (products + products.T) * both / -2

    def squared_norms(self, weights: np.ndarray) -> np.ndarray | None:
        weights = _with_origin(weights)
        sizes = np.abs(weights)
        squares = 0.0 - np.vecdot(weights.dot(self._halves), weights)
        errors = np.vecdot(sizes.dot(self._halves), sizes)
        return None if np.count_nonzero(errors > MOST_GROWTH * squares) else squares

    def squared_distances(self, weights: np.ndarray) -> np.ndarray | None:
        if len(weights) > MOST_PAIRED:
            return None
        squares = self.squared_norms((weights[:, None] - weights).reshape(-1, weights.shape[1]))
        if squares is None:
            return None
        squares = squares.reshape(len(weights), len(weights))
        return (squares + squares.T) / 2


def _with_origin(weights: np.ndarray) -> np.ndarray:
    return np.concatenate([weights, -weights.sum(axis=1, keepdims=True)], axis=1)
