"""How the result compares with the truth. Only the testbed knows who attacked."""

import numpy as np

from ddp_byz.distributed.exchange import Decision
from ddp_byz.updates.geometry import NonFinite


def attackers_share(weights: np.ndarray, attacking: np.ndarray) -> float:
    """`attacking` is 1 for an attacker's row, or the share of a cohort's row that is theirs."""
    total = np.abs(weights).sum()
    return float(np.abs(weights) @ attacking / total) if total else 0.0


def against_honest_mean(decision: Decision, honest: np.ndarray) -> dict[str, float]:
    """The result's angle in degrees, and its distance. Where the rule measured, this is free."""
    if not honest.any():
        return {}
    try:
        pair = decision.result.stack(decision.updates[honest].mean())
        products = (np.array([[1, 0], [0, 1], [1, -1]]) @ pair).inner_products()
    except NonFinite:
        return {}
    result, mean, distance = np.sqrt(np.maximum(products.diagonal(), 0))
    cosine = products[0, 1] / (result * mean) if result * mean else 0
    return {"angle": float(np.degrees(np.arccos(np.clip(cosine, -1, 1)))), "distance": distance}
