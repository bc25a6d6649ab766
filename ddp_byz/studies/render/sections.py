"""Runs that may be compared, and the figures that sum them up."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ddp_byz.studies.results import RunResult, varying

NO_ATTACK = "none"
DIVERGED, MIXED, INCOMPLETE = "†", "‡", "*"
MARKS = {
    DIVERGED: "includes diverged runs, which count as accuracy 0",
    MIXED: "its runs were made by different versions of ddp_byz",
    INCOMPLETE: "incomplete: some runs failed, are damaged or unfinished, or were not made",
    "n/a": "not applicable: the settings break a bound of the rule or the attack",
}


def legend(texts: Sequence[str]) -> list[str]:
    """The meaning of each mark that the texts use."""
    used = [mark for mark in MARKS if any(mark in text for text in texts)]
    return [f"{mark} {MARKS[mark]}" for mark in used]


@dataclass
class Repeats:
    """Runs that differ in their seed alone."""

    runs: list[RunResult] = field(default_factory=list)

    @property
    def ended(self) -> list[RunResult]:
        """One for each seed, since a run that was made twice is not a second sample."""
        return list({run.config.seed: run for run in self.runs if run.ended}.values())

    @property
    def applicable(self) -> bool:
        return not self.runs or any(run.status != "not applicable" for run in self.runs)

    @property
    def complete(self) -> bool:
        return 0 < len(self.ended) == len({run.config.seed for run in self.runs})

    @property
    def accuracy(self) -> float:
        """The mean, in percent."""
        return 100 * statistics.fmean(self.values("accuracy"))

    @property
    def marks(self) -> str:
        diverged = any(run.status == "diverged" for run in self.ended)
        mixed = len({run.version for run in self.ended}) > 1
        return DIVERGED * diverged + MIXED * mixed + INCOMPLETE * (not self.complete)

    @property
    def absence(self) -> str:
        """Why there is no figure; nothing, if no such run was planned."""
        statuses = sorted({run.status for run in self.runs}) if self.applicable else ["n/a"]
        return statuses[0] if statuses else ""

    def values(self, key: str) -> list[float]:
        return [run.summary[key] for run in self.ended if run.summary.get(key) is not None]

    def curves(self, metric: str, steps: Sequence[int]) -> list[list[float]]:
        """A row a run. Past its end a diverged run has accuracy 0, and its removals stand."""
        rows = []
        for run in self.ended:
            after = run.summary.get(metric, 0)
            rows.append([run.curves[metric].get(step, after) for step in steps])
        return rows

    def percent(self, key: str) -> str:
        """The mean and the sample standard deviation, or why there are none."""
        if not self.ended:
            return self.absence
        values = [100 * value for value in self.values(key)]
        mean = f"{statistics.fmean(values):.1f}" if values else ""
        deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return mean + deviation + (self.marks if values else "")


class Section:
    """Runs that share all settings but the rule, the defence, the attack and the seed."""

    def __init__(self, title: str, runs: Sequence[RunResult]) -> None:
        self.title, self.runs = title, runs
        self.hierarchical = runs[0].config.mode == "hierarchical"
        keys = [key for key in varying(runs) if key in ("gar", "defense")]
        keys = keys or ["defense" if self.hierarchical else "gar"]
        self.heading = " / ".join(keys).replace("gar", "rule")
        attacks = dict.fromkeys(run.labels["attack"] for run in runs)
        self.attacks = sorted(attacks, key=lambda attack: attack != NO_ATTACK)
        self.rows: dict[str, dict[str, Repeats]] = {}
        for run in runs:
            name = " / ".join(run.labels[key] for key in keys)
            if name not in self.rows:
                self.rows[name] = {attack: Repeats() for attack in (NO_ATTACK, *self.attacks)}
            self.rows[name][run.labels["attack"]].runs.append(run)

    def titled(self, subject: str) -> str:
        return f"{subject}: {self.title}" if self.title else subject

    def steps(self, metric: str) -> list[int]:
        """The steps at which every finished run has the metric; failing those, any run."""
        finished = [set(run.curves[metric]) for run in self.runs if run.status == "finished"]
        recorded = {step for run in self.runs if run.ended for step in run.curves[metric]}
        return sorted(recorded.intersection(*finished))

    def attacked(self, row: str) -> dict[str, Repeats]:
        """A row's cells under the attacks that apply to it."""
        cells = self.rows[row].items()
        return {attack: cell for attack, cell in cells if attack != NO_ATTACK and cell.applicable}

    def worst_attack(self, row: str) -> str | None:
        means = {attack: cell.accuracy for attack, cell in self.attacked(row).items() if cell.ended}
        return min(means, key=means.__getitem__, default=None)

    def ranked(self) -> list[str]:
        """The rows, from the best worst case down."""

        def worst_case(row: str) -> float:
            attack = self.worst_attack(row)
            return self.rows[row][attack].accuracy if attack else -1

        return sorted(self.rows, key=worst_case, reverse=True)


def split(runs: Sequence[RunResult]) -> list[Section]:
    """One section for each combination of the other settings, so that no mean mixes them."""
    keys = varying(runs)
    keys = [key for key in keys if key not in ("gar", "defense", "attack", "seed")]
    groups = defaultdict(list)
    for run in runs:
        groups[", ".join(f"{key} {run.labels[key]}" for key in keys)].append(run)
    return [Section(title, group) for title, group in groups.items()]
