"""Which rows a rule has rejected, told from its result alone."""

import numpy as np
import torch

from ddp_byz.updates import Updates
from ddp_byz.updates.geometry import NonFinite

FAR = 3  # times the median distance from the result
SLIGHT = 0.1  # of the median weight


def rejected_rows(updates: Updates, result: Updates, values: torch.Tensor) -> np.ndarray:
    """Rows that are not finite, lie far from the result, or got almost none of the usual weight.

    Weights alone would not do: the median has none, and Krum gives none to all rows but one.
    `values` is the result as a tensor.
    """
    # Where the rule measured, distances are free. Else they take one pass, linear in n.
    point = result if updates.is_measured_with(result) else updates.adopt(values)
    distances = distances_from(point, updates)
    rejected = np.isinf(distances) | (distances > FAR * np.sort(distances)[len(distances) // 2])
    if (weights := result.weights_on(updates)) is not None:
        rejected |= weights[0] < SLIGHT * np.sort(weights[0])[len(updates) // 2]
    return rejected


def lengths_of(rows: Updates) -> np.ndarray:
    """Their norms, with an enormous one for a row that is not finite."""
    try:
        return rows.norms()
    except NonFinite:
        return np.minimum(distances_from(rows.zeros(), rows), 1e150)


def distances_from(point: Updates, updates: Updates) -> np.ndarray:
    """Infinite for rows that are not finite; zero for the others, if the point is not."""
    try:
        return updates.distances_to(point, once=True)
    except NonFinite as error:
        spoilt = updates.spoilt_by(error)
        distances = np.where(spoilt, np.inf, 0)
        if spoilt.any() and not spoilt.all():
            distances[~spoilt] = distances_from(point, updates[~spoilt])
        return distances
