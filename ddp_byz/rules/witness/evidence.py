"""Who stands out from the core, and how. A gap must be large as well as significant."""

import numpy as np

from ddp_byz.rules.witness.agreement import SPANS, VIEWS, Agreement
from ddp_byz.rules.witness.core import Core

# In deviations, with 11 workers: of a worker's agreement with the core, and of one pair's excess.
APART, TOO_ALIKE = 4.8, 7.0
TWINS = 12.0  # the same for a pair with no third: two honest workers may hold the same odd data
# A deviation counts as at least this share of the core's agreement. Smaller batches lower it.
LEAST_APART, LEAST_ALIKE = 0.125, 0.03
LEAST_NOISE = 0.003


def deviations(agreement: Agreement, core: Core, spread: np.ndarray) -> np.ndarray:
    """In each table, how much an honest pair may differ from the core's mean."""
    size, n = core.members.sum(), len(core.members)
    level = np.abs(agreement.usual + core.mean)
    # Pairs that differ by more than their noise hold unlike data, and then a few differ far more.
    unlike = np.clip(spread / np.maximum(1.5 * agreement.noise, 0.2 * level), 1, 2)
    few_pairs = 1 + 4 / max(size - 2, 1) ** 2  # whose spread may be small by chance
    many_pairs = max(1, (np.log(n) / np.log(11)) ** 0.5)  # of which some are far out by chance
    return np.maximum(spread * unlike * few_pairs, agreement.noise) * many_pairs


def blame(agreement: Agreement, core: Core, deviation: np.ndarray) -> dict[int, str]:
    """The rows that stand out, each with the strongest evidence against it."""
    members, level = core.members, np.abs(agreement.usual + core.mean)
    gaps = agreement.tables - core.mean[:, None, None]
    standing = np.sort(gaps[:, :, members])[:, :, members.sum() // 2] * ~members
    apart = standing / np.maximum(deviation, LEAST_APART * level)[:, None]
    # What two workers' standings with the core do not explain, they share with each other.
    excess = (gaps - standing[:, :, None] - standing[:, None]) * (
        1 - np.eye(len(members), dtype=np.float32)
    )
    # Beside one far below the core that sum is too low, and an honest worker would seem close.
    is_far_below = apart < -APART / 2
    beside = is_far_below[:, :, None] != is_far_below[:, None]
    alike = (
        np.where(beside, np.minimum(excess, gaps), excess)
        / np.maximum(deviation, LEAST_ALIKE * level)[:, None, None]
    )

    reasons = {}
    for row in np.flatnonzero(np.abs(apart).max(axis=0) > APART).tolist():
        gap = apart[table := np.abs(apart[:, row]).argmax(), row]
        how = "more" if gap > 0 else "less"
        reasons[row] = f"it agrees {how} than the others with the majority: {_tell(table, gap)}"
    likeness = np.where(agreement.copies, np.inf, alike.max(axis=0))
    partners, has_twin = (likeness > TOO_ALIKE).sum(axis=1), likeness.max(axis=1) > TWINS
    # A member of the core may be an honest worker whom others copy, so it gets more doubt.
    is_copied = members & agreement.copies.any(axis=1)
    for row in np.flatnonzero(((partners > 1) | (has_twin & ~members)) & ~is_copied).tolist():
        table = alike[:, row].max(axis=1).argmax()
        if copies := int(agreement.copies[row].sum()):
            reasons[row] = f"it sends the same update as {_others(copies)}"
        elif row not in reasons:
            gap = _tell(table, alike[table, row].max())
            reasons[row] = f"it is too like {_others(int(partners[row]))}: {gap}"
    return reasons


def _others(count: int) -> str:
    return "another worker" if count == 1 else f"{count} other workers"


def _tell(table: np.intp, gap: float) -> str:
    span, view = divmod(int(table), len(VIEWS))
    return f"{abs(gap):.0f} deviations in its {VIEWS[view]}, {SPANS[span]}"
