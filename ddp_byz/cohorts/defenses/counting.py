"""Who attacks, from how far each cohort's loss lies above the ceiling: belief propagation.

Each client attacks in a round with a hidden rate, 0 if it is honest. A cohort with no active
attacker stays under the ceiling. One with c of them among its s members has

    sqrt(loss) = offset of the round + slope * log(c) + shift * log(s) + Student-t noise,

whose parameters, and the share of clients at each rate, are fitted by EM along the way. So one
known attacker explains a flag away, and a loss too high for one attacker does not.
"""

import numpy as np

RATES = np.array([0.0, 0.25, 0.5, 1.0])
PSEUDO_CLIENTS = np.array([9.0, 0.2, 0.3, 0.5])  # the prior on the share at each rate
FALSE_FLAG = (1e-2, 1e-4)  # the likelihood of no attacker: just above the ceiling, and far above
MISSED = 0.02  # the chance that an attacked cohort stays under the ceiling
MISREAD = 0.003  # no count is less likely than this, against the one that fits a loss best
TAILS = 4  # the noise's degrees of freedom
PRIOR_COHORTS, PRIOR_NOISE = 3, 0.06  # keep a lucky fit to a few cohorts from being trusted
ITERATIONS, FLAGS_ONLY = 40, 4  # in all, and before the size of a loss is read
DAMPING = 0.5


def log_odds(members: np.ndarray, rounds: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Each client's log odds of being an attacker.

    `members` is (cohorts, width): clients numbered from 0, padded with -1.
    """
    present = members >= 0
    client, width = members[present], members.shape[1]
    above = excess > 1
    likelihood = np.ones((width + 1, len(members)))  # of each count, for each cohort
    likelihood[0, above] = np.maximum(FALSE_FLAG[0] * excess[above] ** -2, FALSE_FLAG[1])
    likelihood[1:, ~above] = MISSED
    read = above & np.isfinite(excess)
    model = read.any() and _LossModel(excess[read], present[read].sum(1), rounds[read], width)

    shares = _normalised(PSEUDO_CLIENTS)
    active = present * (shares @ RATES)  # the chance of an attack there, from all other evidence
    for iteration in range(ITERATIONS):
        ratio, counts = _cohort_messages(active.T, likelihood)
        if model and iteration >= FLAGS_ONLY:
            likelihood[1:, read] = MISREAD + model.refit(counts[1:, read])
        evidence = 1 + RATES[:, None] * (ratio.T[present] - 1)  # (rates, memberships)
        totals = np.stack([np.bincount(client, row) for row in np.log(evidence)])
        totals += np.log(shares)[:, None]
        beliefs = _normalised(np.exp(totals - totals.max(0)))
        shares = _normalised(beliefs.sum(1) + PSEUDO_CLIENTS)
        change = RATES @ _normalised(beliefs[:, client] / evidence) - active[present]
        active[present] += (1 - DAMPING) * change
    # Among few clients the same pairs meet again and again, and their evidence is counted twice.
    fresh = (len(totals[0]) - present.sum(1).mean()) / max(1, len(totals[0]) - 1)
    return fresh * (np.logaddexp.reduce(totals[1:]) - totals[0])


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


class _LossModel:
    """The law of a flagged cohort's loss, given its count of attackers from 1 to `most`."""

    def __init__(self, excess: np.ndarray, sizes: np.ndarray, rounds: np.ndarray, most: int):
        # Relative to the median, and capped, so that one huge loss cannot steer the fit.
        self.score = np.sqrt(excess / np.median(excess)).clip(max=10)
        self.rounds = rounds - rounds.min()
        terms = np.broadcast_arrays(1, np.log(np.arange(1, most + 1))[:, None], np.log(sizes))
        self.design = np.stack(terms, 2)  # (counts, cohorts, 3)
        self.trust = np.ones(self.design.shape[:2])  # Student's t, as weights on squared errors

    def refit(self, posterior: np.ndarray) -> np.ndarray:
        """One EM step. Returns each count's likelihood, against that of the best."""
        weights = _normalised(posterior + 1e-12) * self.trust
        weighted = self.design * weights[..., None]
        gram = weighted.reshape(-1, 3).T @ self.design.reshape(-1, 3)
        fit = np.linalg.solve(gram + 1e-6 * np.eye(3), self.score @ weighted.sum(0))
        errors = self.score - self.design @ fit
        # A round's offset comes from its other cohorts, so that it cannot fit this one's noise.
        others = self._others(weights.sum(0)) + PRIOR_COHORTS
        errors -= self._others((weights * errors).sum(0)) / others
        squares = (weights * errors**2).sum() + PRIOR_COHORTS * PRIOR_NOISE**2
        self.trust = (TAILS + 1) / (TAILS + errors**2 * len(self.score) / squares)
        return (self.trust / self.trust.max(0)) ** ((TAILS + 1) / 2)

    def _others(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.rounds, values)[self.rounds] - values


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(0)
