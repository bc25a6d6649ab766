"""Who sends reversed updates: regress the cohorts' alignments on their memberships.

A cohort's alignment is the mean of its members', so reshuffling gives each client's own, with a
standard error. Honest clients differ in size but not in sign: only a negative one is suspect.
"""

import numpy as np
import torch

RIDGE = 0.02  # an honest client's noise variance, over that of a vague prior on its alignment
PSEUDO_CLIENTS = 1, 10  # reversed and honest, for the prior odds
HONEST_SPREAD, REVERSED_SPREAD = 0.4, 0.7  # of clients' alignments, about 1 and about -1
GRID = np.arange(0.025, 3, 0.05)[:, None]
MIN_FREEDOM = 5  # spare cohorts, from which the noise is estimated
MIN_MEDIAN = 0.25  # if the median client looks no better than this, the score has failed


def log_odds(members: np.ndarray, alignment: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each client's log odds that its alignment is negative, and that alignment.

    `members` is (cohorts, width): clients numbered from 0, padded with -1.
    """
    clients, present = members.max() + 1, members >= 0
    sizes = present.sum(1)
    # Least squares about 1. Each cohort is weighted by its size, since its noise falls with that.
    cohort, first, second = np.nonzero(present[:, :, None] & present[:, None, :])
    pairs = members[cohort, first] * clients + members[cohort, second]
    gram = np.bincount(pairs, 1 / sizes[cohort], clients**2).reshape(clients, clients)
    factor = torch.linalg.cholesky(torch.from_numpy(gram + RIDGE * np.eye(clients)))
    inverse = torch.cholesky_inverse(factor).numpy()
    own = 1 + inverse @ np.bincount(members[present], np.repeat(alignment - 1, sizes))

    freedom = len(members) - clients + RIDGE * inverse.trace()
    if freedom < MIN_FREEDOM or np.median(own) < MIN_MEDIAN:
        return np.full(clients, -np.inf), own
    residual = alignment - (own[members] * present).sum(1) / sizes
    squares = (sizes @ residual**2 + RIDGE * np.sum((own - 1) ** 2)) * inverse.diagonal() + 1e-12

    def evidence(sign: int, spread: float) -> np.ndarray:
        """Student's t about each true alignment of this sign, averaged over their prior."""
        prior = np.exp(-(((GRID - 1) / spread) ** 2) / 2)
        fit = -(freedom + 1) / 2 * np.log1p((own - sign * GRID) ** 2 / squares)
        return np.logaddexp.reduce(fit + np.log(prior / prior.sum()))

    ratio = evidence(-1, REVERSED_SPREAD) - evidence(1, HONEST_SPREAD)
    reversing, honest = np.add(PSEUDO_CLIENTS, [np.sum(ratio > 0), np.sum(ratio <= 0)])
    return ratio + np.log(reversing / honest), own
