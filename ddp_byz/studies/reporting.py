"""From a folder of runs to its tables, figures and page."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from rich.console import Console

from ddp_byz.common.files import atomic_write
from ddp_byz.common.ranges import Range
from ddp_byz.errors import InputError
from ddp_byz.studies.names import slug
from ddp_byz.studies.render import figures, formats, page, sections, tables
from ddp_byz.studies.render.tables import ReportTable
from ddp_byz.studies.results import RunResult, read_runs


def report(folder: Path, out: Path | None = None, *, last: int = 1) -> None:
    """Print the tables of the runs in `folder`, and write the report there or in `out`.

    Each run counts with the mean of its `last` evaluations.

    Example: `report(Path("runs/first"), last=5)`.
    """
    Range(at_least=1).check("--last", last)
    runs, out = read_runs(folder, last), out or folder
    lead = _lead(runs, last)
    try:
        shown = _write_report(runs, folder.resolve().name, lead, out)
    except OSError as error:
        raise InputError(f"Cannot write the report in {out}: {error}. Give --out.") from error
    console = Console(width=None if sys.stdout.isatty() else formats.MARKDOWN_WIDTH)
    for table in shown:
        formats.show(table, console)
    print(f"\n{lead}\nThe report is {out / 'report.html'}")


def _write_report(runs: Sequence[RunResult], title: str, lead: str, out: Path) -> list[ReportTable]:
    """Returns the tables that are worth printing."""
    (out / "figures").mkdir(parents=True, exist_ok=True)
    chapters: dict[str, list[ReportTable | Path]] = {}
    if hierarchical := [run for run in runs if run.config.mode == "hierarchical"]:
        chapters["Removals"] = [tables.removals(hierarchical)]
    for number, section in enumerate(sections.split(runs), start=1):
        made = [tables.accuracy(section)]
        if len(section.attacks) > 1:
            made.append(tables.worst_cases(section))
        images = _save_figures(section, out / "figures", number)
        chapters[section.title or "Results"] = [*(table for table in made if table.rows), *images]
    results = [
        part for parts in chapters.values() for part in parts if isinstance(part, ReportTable)
    ]
    problems = [table for table in [tables.problems(runs)] if table.rows]
    chapters["Runs"] = [*problems, tables.settings(runs)]

    texts = {
        "results.csv": formats.as_csv(runs),
        "tables.md": "\n".join([lead + "\n", *map(formats.markdown, results + problems)]),
        "tables.tex": "\n".join(map(formats.latex, results)),
        "report.html": page.html_page(title, lead, chapters),
    }
    for name, text in texts.items():
        with atomic_write(out / name) as file:
            file.write(text.encode())
    return results + problems


def _save_figures(section: sections.Section, folder: Path, number: int) -> Iterator[Path]:
    prefix = f"{number}-{slug(section.title)}-" if section.title else ""
    with matplotlib.rc_context(figures.STYLE):
        for name, figure in figures.draw(section):
            for kind in ("png", "pdf"):
                with atomic_write(folder / f"{prefix}{name}.{kind}") as file:
                    figure.savefig(file, format=kind)
            yield folder / f"{prefix}{name}.png"


def _lead(runs: Sequence[RunResult], last: int) -> str:
    counts = Counter(run.status for run in runs)
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    taken = f"the mean of its last {last} evaluations" if last > 1 else "its last evaluation"
    return (
        f"Runs: {statuses}. A run's accuracy is {taken}. "
        "Tables give the mean ± the sample standard deviation over the seeds."
    )
