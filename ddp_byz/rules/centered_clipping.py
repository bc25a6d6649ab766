"""Karimireddy, He and Jaggi 2021, "Learning from History for Byzantine Robust Optimization"."""

from dataclasses import dataclass

from ddp_byz.common.ranges import Count, Positive
from ddp_byz.rules.base import Rule, clipping, median_length
from ddp_byz.updates import Updates


@dataclass(kw_only=True)
class CenteredClipping(Rule):
    """From the last result v, repeat: v += the mean of x_i - v, each clipped to `tau`.

    The paper's `tau` is a constant. Unset, it is the rows' median distance from v.
    """

    tau: Positive | None = None
    iterations: Count = 3
    uses_f = False
    depends_on_scale = True

    def aggregate(self, updates: Updates, f: int) -> Updates:
        centre = self.state.get("centre", updates.zeros())
        for _ in range(self.iterations):
            distances = updates.distances_to(centre)
            pulls = clipping(distances, self.tau or median_length(distances)) / len(updates)
            centre = pulls @ updates + (1 - pulls.sum()) * centre
        self.state["centre"] = centre
        return centre
