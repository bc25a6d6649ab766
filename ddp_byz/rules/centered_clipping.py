"""Karimireddy, He and Jaggi 2021, "Learning from History for Byzantine Robust Optimization"."""

from dataclasses import dataclass

from ddp_byz.errors import check_range
from ddp_byz.rules.base import Rule, clipping
from ddp_byz.updates import Updates


@dataclass(kw_only=True)
class CenteredClipping(Rule):
    """From the last result v, repeat: v += the mean of x_i - v, each clipped to `tau`."""

    tau: float = 10.0
    iterations: int = 3
    uses_f = False
    depends_on_scale = True

    def __post_init__(self) -> None:
        check_range("centered_clipping:tau", self.tau, above=0)
        check_range("centered_clipping:iterations", self.iterations, at_least=1)

    def aggregate(self, updates: Updates, f: int) -> Updates:
        centre = self.state["centre"] if self.state else updates.zeros()
        for _ in range(self.iterations):
            pulls = clipping(updates.distances_to(centre), self.tau) / len(updates)
            centre = pulls @ updates + (1 - pulls.sum()) * centre
        self.state["centre"] = centre
        return centre
