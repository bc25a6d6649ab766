"""The mean, and rules that treat each coordinate on its own.

Yin, Chen, Ramchandran and Bartlett 2018 (median, trimmed mean); Xie, Koyejo and Gupta 2018
(MeaMed).
"""

from ddp_byz.rules.base import Rule, sample_counts
from ddp_byz.updates import Updates


class Mean(Rule):
    """The mean, weighted by sample counts where they are known. No defence."""

    uses_f = False

    def fewest_rows(self, f: int) -> int:
        return 1

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates.mean(sample_counts(updates, self.context))


class Median(Rule):
    """The median of each coordinate."""

    uses_f = False

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates.median()


class TrimmedMean(Rule):
    """Per coordinate, the mean of all but the f lowest and the f highest values."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates.trimmed_mean(f)


class MeaMed(Rule):
    """Per coordinate, the mean of the n - f values nearest the median."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates.mean_nearest_median(len(updates) - f)
