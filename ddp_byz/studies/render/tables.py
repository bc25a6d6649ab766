"""The report's tables, as plain text. `formats` renders them."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ddp_byz.config.schema import HIERARCHICAL_ONLY
from ddp_byz.studies.render.sections import INCOMPLETE, NO_ATTACK, Repeats, Section, legend
from ddp_byz.studies.results import RunResult, varying


@dataclass(frozen=True)
class ReportTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1  # how many leading columns name a row

    @property
    def legend(self) -> list[str]:
        return legend([text for row in self.rows for text in row[self.labels :]])

    def without_blank_columns(self) -> "ReportTable":
        columns = range(len(self.header))
        return self._select([i for i in columns if any(row[i] for row in self.rows)])

    def blocks(self, width: int) -> Iterator["ReportTable"]:
        """The table cut into blocks of at most `width` characters, each with the row labels."""
        sizes = [max(map(len, column)) + 3 for column in zip(self.header, *self.rows, strict=True)]
        labels = list(range(self.labels))
        taken: list[int] = []
        for column in range(self.labels, len(sizes)):
            if taken and sum(sizes[i] for i in (*labels, *taken, column)) > width:
                yield self._select(labels + taken)
                taken = []
            taken.append(column)
        yield self._select(labels + taken)

    def _select(self, columns: list[int]) -> "ReportTable":
        header, *rows = ([row[i] for i in columns] for row in (self.header, *self.rows))
        return replace(self, header=header, rows=rows)


def accuracy(section: Section) -> ReportTable:
    rows = [
        [name, *(cells[attack].percent("accuracy") for attack in section.attacks)]
        for name, cells in section.rows.items()
    ]
    return ReportTable(
        section.titled("Test accuracy (%)"), [section.heading, *section.attacks], rows
    )


def worst_cases(section: Section) -> ReportTable:
    """Each rule's lowest mean over the attacks, and its loss against its own clean run."""
    rows = []
    for name in section.ranked():
        if (attack := section.worst_attack(name)) is None:
            continue
        clean, worst = section.rows[name][NO_ATTACK], section.rows[name][attack]
        attacked = section.attacked(name).values()
        case = worst.percent("accuracy").removesuffix(INCOMPLETE)
        case += INCOMPLETE * (not all(cell.complete for cell in attacked))
        loss = f"{clean.accuracy - worst.accuracy:z.1f}" if clean.ended else ""
        # A backdoor leaves accuracy alone, so the worst case would not show it.
        backdoor = max(
            attacked, key=lambda c: statistics.fmean(c.values("backdoor_success") or [-1])
        )
        success = backdoor.percent("backdoor_success") if backdoor.ended else ""
        rows.append([name, clean.percent("accuracy"), case, attack, loss, success])
    header = [section.heading, "clean", "worst case", "under", "points lost", "backdoor success"]
    title = section.titled("Worst case over the attacks (%)")
    return ReportTable(title, header, rows).without_blank_columns()


def removals(runs: Sequence[RunResult]) -> ReportTable:
    """All hierarchical runs, a row for each combination of their settings."""
    keys = varying(runs)
    keys = [key for key in keys if key not in ("attack", "defense", "seed")] + ["attack", "defense"]
    groups: dict[tuple[str, ...], Repeats] = defaultdict(Repeats)
    for run in runs:
        groups[tuple(str(run.labels[key]) for key in keys)].runs.append(run)
    # Like rows go together, even if they come from different grids.
    columns = [list(dict.fromkeys(column)) for column in zip(*groups, strict=True)]
    order = sorted(groups, key=lambda labels: list(map(list.index, columns, labels)))
    rows = [[*labels, *_removal_figures(groups[labels])] for labels in order]
    header = [*keys, "runs", "attackers removed", "honest removed", "rounds"]
    header += ["accuracy (%)", "backdoor success (%)"]
    title = "Removals: mean (range); rounds until the last attacker went: median (range)"
    return ReportTable(title, header, rows, labels=len(keys)).without_blank_columns()


def problems(runs: Sequence[RunResult]) -> ReportTable:
    """The runs that did not finish, counted by their cause."""
    counts = Counter((run.status, run.cause) for run in runs if run.status != "finished")
    rows = [[status, cause, str(count)] for (status, cause), count in sorted(counts.items())]
    return ReportTable("Runs that did not finish", ["status", "cause", "runs"], rows, labels=2)


def settings(runs: Sequence[RunResult]) -> ReportTable:
    """The values that the runs were made with."""
    values = defaultdict[str, dict[str, None]](dict)
    for run in runs:
        for key, value in run.labels.items():
            if value is not None and (run.config.mode != "flat" or key not in HIERARCHICAL_ONLY):
                values[key][str(value)] = None
    rows = [[key, "; ".join(taken)] for key, taken in values.items()]
    return ReportTable("Settings", ["setting", "values"], rows, labels=2)


def _removal_figures(cell: Repeats) -> list[str]:
    caught = honest = rounds = backdoor = ""
    if cell.ended:
        honest = _spread(cell.values("honest_removed"), statistics.fmean)
        backdoor = cell.percent("backdoor_success")
        if attackers := cell.runs[0].config.attackers:
            caught = f"{_spread(cell.values('attackers_removed'), statistics.fmean)} of {attackers}"
            # A run in which an attacker stayed counts as the slowest.
            lasts = cell.values("last_attacker_round")
            rounds = _spread(lasts + [math.inf] * (len(cell.ended) - len(lasts)), statistics.median)
    return [str(len(cell.ended)), caught, honest, rounds, cell.percent("accuracy"), backdoor]


def _spread(values: list[float], centre: Callable[[list[float]], float]) -> str:
    low, middle, high = (
        "never" if value == math.inf else f"{round(value, 1):g}"
        for value in (min(values), centre(values), max(values))
    )
    return middle if low == high else f"{middle} ({low} to {high})"
