"""From a folder of runs to its tables, figures and page."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from rich.console import Console

from ddp_byz.errors import InputError, check_range
from ddp_byz.studies import figures, formats, page, sections, tables
from ddp_byz.studies.plan import slug
from ddp_byz.studies.results import Run, read_runs
from ddp_byz.studies.tables import Table


def report(folder: Path, out: Path | None = None, *, last: int = 1) -> None:
    """Print the tables of the runs in `folder`, and write the report there or in `out`."""
    check_range("--last", last, at_least=1)
    runs = read_runs(folder, last)
    out = out or folder
    try:
        (out / "figures").mkdir(parents=True, exist_ok=True)
        formats.write_csv(runs, out / "results.csv")
    except OSError as error:
        raise InputError(f"Cannot write the report in {out}: {error}. Give --out.") from error

    chapters: dict[str, list[Table | Path]] = {}
    if hierarchical := [run for run in runs if run.config.mode == "hierarchical"]:
        chapters["Removals"] = [tables.removals(hierarchical)]
    for number, section in enumerate(sections.split(runs), start=1):
        made = [tables.accuracy(section)]
        if len(section.attacks) > 1:
            made.append(tables.worst_cases(section))
        images = _save_figures(section, out / "figures", number)
        chapters[section.title or "Results"] = [*(table for table in made if table.rows), *images]
    results = [part for parts in chapters.values() for part in parts if isinstance(part, Table)]
    problems = [table for table in [tables.problems(runs)] if table.rows]
    chapters["Runs"] = [*problems, tables.settings(runs)]

    lead = _lead(runs, last)
    texts = {
        "tables.md": "\n".join([lead + "\n", *map(formats.markdown, results + problems)]),
        "tables.tex": "\n".join(map(formats.latex, results)),
        "report.html": page.render(folder.resolve().name, lead, chapters),
    }
    for name, text in texts.items():
        (out / name).write_text(text, encoding="utf-8")
    console = Console(width=None if sys.stdout.isatty() else formats.MARKDOWN_WIDTH)
    for table in results + problems:
        formats.show(table, console)
    print(f"\n{lead}\nThe report is {out / 'report.html'}")


def _save_figures(section: sections.Section, folder: Path, number: int) -> Iterator[Path]:
    prefix = f"{number}-{slug(section.title)}-" if section.title else ""
    with matplotlib.rc_context(figures.STYLE):
        for name, figure in figures.draw(section):
            path = folder / f"{prefix}{name}.png"
            figure.savefig(path)
            figure.savefig(path.with_suffix(".pdf"))
            yield path


def _lead(runs: Sequence[Run], last: int) -> str:
    counts = Counter(run.status for run in runs)
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    taken = f"the mean of its last {last} evaluations" if last > 1 else "its last evaluation"
    return (
        f"Runs: {statuses}. A run's accuracy is {taken}. "
        "Tables give the mean ± the sample standard deviation over the seeds."
    )
