"""Who attacks, from how far each cohort's loss lies above the ceiling: belief propagation.

Each client attacks in a round with a hidden rate, 0 if it is honest. A cohort with no active
attacker stays under the ceiling. One with c of them among its s members has

    log(excess) = offset of the round + slope * log(c) + shift * log(s) + Student-t noise,

whose parameters, and the share of clients at each rate, are fitted by EM along the way. So one
known attacker explains a flag away, and a loss too high for one attacker does not.
"""

import numpy as np

RATES = np.array([0.0, 0.25, 0.5, 1.0])
PSEUDO_CLIENTS = np.array([9.0, 0.2, 0.3, 0.5])  # the prior on the share at each rate
MISREAD = 0.003  # no count is less likely than this, against the one that fits a loss best
MISSED = 0.02  # the chance that an attacked cohort stays under the ceiling
DAMPING = 0.5
ITERATIONS = 40
FLAGS_ONLY = 4  # iterations before the size of a loss is read
TAILS = 4  # the noise's degrees of freedom
LEAST_NOISE = 0.02


def log_odds(members: np.ndarray, rounds: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Each client's log odds of being an attacker.

    `members` is (cohorts, width): clients numbered from 0, padded with -1.
    """
    present = members >= 0
    client = members[present]
    above = excess > 1
    likelihood = np.ones((members.shape[1] + 1, len(members)))  # of each count, for each cohort
    likelihood[0, above] = MISREAD
    likelihood[1:, ~above] = MISSED
    read = above & np.isfinite(excess)

    shares = PSEUDO_CLIENTS / PSEUDO_CLIENTS.sum()
    active = present * (shares @ RATES)  # the chance of an attack there, from all other evidence
    for iteration in range(ITERATIONS):
        ratio, counts = _cohort_messages(active.T, likelihood)
        if iteration >= FLAGS_ONLY and read.any():
            likelihood[1:, read] = MISREAD + _count_likelihood(
                counts[1:, read], np.log(excess[read]), present[read].sum(1), rounds[read]
            )
        evidence = 1 + RATES[:, None] * (ratio.T[present] - 1)  # (rates, memberships)
        totals = np.stack([np.bincount(client, row) for row in np.log(evidence)])
        totals += np.log(shares)[:, None]
        beliefs = _normalised(np.exp(totals - totals.max(0)))
        shares = _normalised(beliefs.sum(1) + PSEUDO_CLIENTS)
        change = RATES @ _normalised(beliefs[:, client] / evidence) - active[present]
        active[present] += (1 - DAMPING) * change
    return np.logaddexp.reduce(totals[1:]) - totals[0]


def _cohort_messages(active: np.ndarray, likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each member's likelihood ratio for being active, and the posterior of each cohort's count."""
    before = [np.zeros_like(likelihood)]  # the distribution of the count among earlier members
    before[0][0] = 1
    for chance in active:
        counts = before[-1] * (1 - chance)
        counts[1:] += before[-1][:-1] * chance
        before.append(counts)
    ratio = np.empty(active.shape)
    after = likelihood  # of the count so far, averaged over the later members
    for seat in reversed(range(len(active))):
        earlier = before[seat][: seat + 1]
        ratio[seat] = (earlier * after[1:]).sum(0) / (earlier * after[:-1]).sum(0)
        after = after[:-1] * (1 - active[seat]) + after[1:] * active[seat]
    return ratio, _normalised(before[-1] * likelihood)


def _count_likelihood(
    counts: np.ndarray, score: np.ndarray, sizes: np.ndarray, rounds: np.ndarray
) -> np.ndarray:
    """Refit the model of a loss, and give each count from 1 its likelihood against the best."""
    counts = _normalised(counts + 1e-12)
    logs = np.log(np.arange(1, len(counts) + 1))[:, None]
    expected = (logs * counts).sum(0)
    doubt = ((logs - expected) ** 2 * counts).sum(0)

    design = np.stack([expected, np.log(sizes)], 1)
    design, score = design - design.mean(0), score - score.mean()
    gram = design.T @ design + np.diag([doubt.sum() + 1e-3, 1e-3])
    slope, shift = np.linalg.solve(gram, design.T @ score)
    slope = max(slope, 0.0)
    residual = score - design @ [slope, shift]
    # A round's offset comes from its other cohorts, so that it cannot fit this one's noise.
    index = rounds - rounds.min()
    residual -= (np.bincount(index, residual)[index] - residual) / np.bincount(index)[index]

    errors = residual + slope * (expected - logs)
    variance = (errors**2 * counts).sum() / max(1, len(score) - 3) + LEAST_NOISE**2
    density = (1 + errors**2 / (TAILS * variance)) ** (-(TAILS + 1) / 2)
    return density / density.max(0)


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(0)
