"""Tables in the terminal, Markdown, LaTeX, HTML and CSV. In each, a name stays text."""

import csv
import io
import re
from collections.abc import Sequence
from html import escape
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from ddp_byz.studies.render.tables import ReportTable
from ddp_byz.studies.results import RunResult

# The characters that fit across a page.
MARKDOWN_WIDTH, LATEX_WIDTH = 150, 110

_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\, these would start its argument
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "†": r"\dag{}", "‡": r"\ddag{}"}
)


def show(table: ReportTable, console: Console) -> None:
    console.print(Text("\n" + table.title, style="bold"), end="")
    for block in table.blocks(console.width):
        view = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for i, name in enumerate(block.header):
            view.add_column(
                Text(name), justify="left" if i < table.labels else "right", overflow="fold"
            )
        for row in block.rows:
            view.add_row(*map(Text, row))
        console.line()
        console.print(view)
    for line in table.legend:
        console.print(Text(line, style="dim"))


def markdown(table: ReportTable) -> str:
    def text(cell: str) -> str:
        # An underscore inside a word is no markup, and most names have one.
        return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)

    parts = [f"### {text(table.title)}"]
    for block in table.blocks(MARKDOWN_WIDTH):
        rule = ["---"] * table.labels + ["--:"] * (len(block.header) - table.labels)
        lines = (f"| {' | '.join(map(text, row))} |" for row in (block.header, rule, *block.rows))
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, *map(text, table.legend)]) + "\n"


def latex(table: ReportTable) -> str:
    """A float for each block. The document needs the booktabs package."""
    caption = "".join(f"{part.translate(_LATEX)}. " for part in (table.title, *table.legend))
    lines = []
    for block in table.blocks(LATEX_WIDTH):
        header, *rows = (
            " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
            for row in (block.header, *block.rows)
        )
        columns = "l" * table.labels + "r" * (len(block.header) - table.labels)
        lines += [
            r"\begin{table}[htbp]",
            r"\centering\footnotesize",
            rf"\caption{{{caption.strip()}}}",
        ]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def html(table: ReportTable) -> str:
    def line(row: list[str], tag: str) -> str:
        kinds = ["label"] * table.labels + ["figure"] * (len(row) - table.labels)
        cells = zip(kinds, map(escape, row), strict=True)
        return "<tr>" + "".join(f"<{tag} class={k}>{cell}</{tag}>" for k, cell in cells) + "</tr>"

    body = "\n".join(line(row, "td") for row in table.rows)
    legend = "".join(f"<p class=legend>{escape(entry)}</p>" for entry in table.legend)
    return (
        f"<h3>{escape(table.title)}</h3>\n<div class=scroll><table>"
        f"<thead>{line(table.header, 'th')}</thead>\n<tbody>{body}</tbody></table></div>{legend}"
    )


def as_csv(runs: Sequence[RunResult]) -> str:
    """A row a run: its status, its settings and the single values of its summary."""
    rows = [
        {"run": run.name, "status": run.status, "cause": run.cause, "version": run.version}
        | vars(run.config)
        | run.labels
        | {
            "steps_run" if key == "steps" else key: value
            for key, value in run.summary.items()
            if not isinstance(value, list | dict)
        }
        for run in runs
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
