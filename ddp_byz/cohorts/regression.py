"""Who sends reversed updates: regress the cohorts' alignments on their memberships.

A cohort's alignment is the mean of its members', so reshuffling gives each client's own, with a
standard error. Honest clients differ in size but not in sign, so the test is of the sign alone.
"""

import numpy as np
import torch

RIDGE = 0.02  # an honest client's noise variance, over that of the prior on its alignment
PRIOR_ODDS = 0.1
MIN_FREEDOM = 5  # spare cohorts, from which the noise is estimated
MIN_MEDIAN = 0.25  # if the median client looks no better than this, the score has failed


def log_odds(members: np.ndarray, alignment: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each client's log odds that its alignment is negative, and that alignment.

    `members` is (cohorts, width): clients numbered from 0, padded with -1.
    """
    from scipy.special import stdtr

    clients = members.max() + 1
    no_evidence = np.full(clients, -np.inf), np.ones(clients)
    usable = np.isfinite(alignment)
    members, alignment = members[usable], alignment[usable]
    present = members >= 0
    sizes = present.sum(1)
    seen = np.bincount(members[present], minlength=clients) > 0
    if len(members) < MIN_FREEDOM:
        return no_evidence

    # Least squares about 1, each cohort weighted by its size, since its noise falls with that.
    cohort, first, second = np.nonzero(present[:, :, None] & present[:, None, :])
    pairs = members[cohort, first] * clients + members[cohort, second]
    gram = np.bincount(pairs, 1 / sizes[cohort], clients**2).reshape(clients, clients)
    factor = torch.linalg.cholesky(torch.from_numpy(gram + RIDGE * np.eye(clients)))
    inverse = torch.cholesky_inverse(factor).numpy()
    own = 1 + inverse @ np.bincount(members[present], np.repeat(alignment - 1, sizes), clients)

    freedom = len(members) - clients + RIDGE * inverse.trace()
    if freedom < MIN_FREEDOM or np.median(own[seen]) < MIN_MEDIAN:
        return no_evidence
    residual = alignment - (own[members] * present).sum(1) / sizes
    variance = (sizes @ residual**2 + RIDGE * np.sum((own - 1) ** 2)) / freedom
    t = own / np.sqrt(variance * inverse.diagonal() + 1e-12)
    negative, positive = np.log(stdtr(freedom, [-t, t]).clip(1e-300))
    return np.log(PRIOR_ODDS) + negative - positive, own
