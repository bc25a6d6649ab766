"""The report's figures. Draw and save them under `STYLE`."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ddp_byz.studies.render.sections import NO_ATTACK, Repeats, Section, legend

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name may hold a $
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
    "savefig.bbox": "tight",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
AXIS_LABELS = {
    "accuracy": "test accuracy (%)",
    "attackers_removed": "attackers removed",
    "honest_removed": "honest removed",
}
DASHES = ("-", "--", "-.", ":")  # lines that coincide stay visible
MAX_LINES = 10  # a panel with more rules than the palette has colours cannot be read
PANELS_ACROSS = 5


def draw(section: Section) -> Iterator[tuple[str, Figure]]:
    """The figures that a section has data for, with their names."""
    cells = [cell for row in section.rows.values() for cell in row.values() if cell.ended]
    if len(cells) > 1:
        yield "heat-map", heat_map(section)
    if not cells:
        return
    if len(section.rows) > MAX_LINES:
        yield "accuracy", curves_by_rule(section)
    else:
        yield "accuracy", curves_by_attack(section, "accuracy")
    if section.hierarchical:
        yield "removals", curves_by_attack(section, "attackers_removed", "honest_removed")


def heat_map(section: Section) -> Figure:
    """Colour is logarithmic in the points lost, since losing 2 matters as well as losing 80."""
    rows = section.ranked()
    cells = [[section.rows[row][attack] for attack in section.attacks] for row in rows]
    means = np.array([[cell.accuracy if cell.ended else np.nan for cell in row] for row in cells])
    best = np.nanmax(means)
    norm = SymLogNorm(linthresh=1, linscale=0.3, vmin=0, vmax=100)
    margin = 0.07 * max(map(len, rows)), 0.045 * max(map(len, section.attacks))
    size = 0.55 * len(section.attacks) + margin[0] + 1.6, 0.27 * max(len(rows), 5) + margin[1] + 0.6
    figure = Figure(figsize=size)
    axes = figure.subplots()
    colours = colormaps["YlOrRd"].with_extremes(bad="0.92")
    image = axes.imshow(best - means, cmap=colours, norm=norm, aspect="auto")
    for (y, x), mean in np.ndenumerate(means):
        cell = cells[y][x]
        text = f"{mean:.1f}{cell.marks}" if cell.ended else cell.absence
        colour = "white" if best - mean > 20 else "black"
        axes.text(x, y, text, ha="center", va="center", color=colour, size=8 if cell.ended else 6.5)
    axes.set_xticks(
        range(len(section.attacks)),
        section.attacks,
        rotation=40,
        ha="right",
        rotation_mode="anchor",
    )
    axes.set_yticks(range(len(rows)), rows)
    axes.tick_params(length=0)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    bar = figure.colorbar(
        image, ticks=[0, 1, 3, 10, 30, 100], format="%g", pad=0.02, aspect=4 * size[1]
    )
    bar.set_label(f"points below {best:.1f}")
    bar.minorticks_off()
    marks = "".join(cell.marks for row in cells for cell in row if cell.ended)
    axes.set_xlabel("\n".join(legend([marks])), size=7.5)
    _title(figure, section.titled("Test accuracy (%)"))
    return figure


def curves_by_attack(section: Section, *metrics: str) -> Figure:
    """A panel for each attack and a line for each rule, against the first clean run."""
    figure, grids = _panels(len(section.attacks), metrics, section)
    clean = next((name for name, row in section.rows.items() if row[NO_ATTACK].ended), None)
    for metric, grid in zip(metrics, grids, strict=True):
        plot = partial(_plot, metric=metric, steps=section.steps(metric))
        for axes, attack in zip(grid, section.attacks, strict=True):
            axes.set_title(_wrap("no attack" if attack == NO_ATTACK else attack))
            for i, (name, row) in enumerate(section.rows.items()):
                plot(axes, row[attack], label=name, color=f"C{i}", ls=DASHES[i % len(DASHES)])
            if metric == "accuracy" and clean and attack != NO_ATTACK:
                label = f"no attack ({section.heading}: {clean})"
                plot(
                    axes, section.rows[clean][NO_ATTACK], band=False, label=label, color="k", lw=0.6
                )
        if metric != "accuracy":
            _frame_removals(grid, section)
    return _finish(figure, section)


def curves_by_rule(section: Section) -> Figure:
    """A panel for each rule, with its clean run and its worst attack picked out."""
    rows = [name for name in section.ranked() if any(c.ended for c in section.rows[name].values())]
    figure, [grid] = _panels(len(rows), ["accuracy"], section)
    plot = partial(_plot, metric="accuracy", steps=section.steps("accuracy"))
    for axes, name in zip(grid, rows, strict=True):
        row, worst = section.rows[name], section.worst_attack(name)
        axes.set_title(_wrap(name) + (f"\nworst: {worst}" if worst else ""))
        for attack, cell in section.attacked(name).items():
            if attack != worst:
                plot(axes, cell, band=False, label="other attacks", color="0.75", lw=0.6)
        plot(axes, row[NO_ATTACK], label="no attack", color="C0")
        if worst:
            plot(axes, row[worst], label="worst attack", color="C3")
        axes.set_ylim(-2, 100)
    return _finish(figure, section)


def _plot(
    axes: Axes, cell: Repeats, metric: str, steps: list[int], band: bool = True, **style: Any
) -> None:
    if not cell.ended:
        return
    values = np.array(cell.curves(metric, steps)) * (100 if metric == "accuracy" else 1)
    axes.plot(steps, values.mean(0), marker="." if len(steps) == 1 else "", **style)
    if band:
        low, high = values.min(0), values.max(0)
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.15, lw=0)


def _panels(
    count: int, metrics: Sequence[str], section: Section
) -> tuple[Figure, list[list[Axes]]]:
    """`count` labelled panels for each metric, each metric starting on a new line."""
    down = math.ceil(count / PANELS_ACROSS)
    across = math.ceil(count / down)
    figure = Figure(figsize=(max(2.7 * across, 6), 2.1 * down * len(metrics) + 0.8))
    layout = figure.add_gridspec(down * len(metrics), across)
    grids = []
    for block, metric in enumerate(metrics):
        grid = [figure.add_subplot(layout[block * down * across + i]) for i in range(count)]
        for axes in grid:
            axes.set_xlabel("round" if section.hierarchical else "step")
            axes.xaxis.set_major_locator(_whole_numbers())
        for axes in grid[::across]:
            axes.set_ylabel(AXIS_LABELS[metric])
        grids.append(grid)
    return figure, grids


def _frame_removals(grid: list[Axes], section: Section) -> None:
    """One scale for all panels, and only the rounds up to the last removal."""
    summaries = [run.summary for run in section.runs if run.ended]
    end = max(summary["steps"] for summary in summaries)
    rounds = [removal["round"] for summary in summaries for removal in summary["removals"]]
    top = max(1, *(axes.get_ylim()[1] for axes in grid))
    for axes in grid:
        axes.set_xlim(0, min(max(rounds, default=end) + 3, end))
        axes.set_ylim(-0.04 * top, top)
        axes.yaxis.set_major_locator(_whole_numbers())


def _whole_numbers() -> MaxNLocator:
    return MaxNLocator(6, integer=True, steps=[1, 2, 5, 10])


def _wrap(title: str) -> str:
    return textwrap.fill(title, 38)


def _finish(figure: Figure, section: Section) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    widths = [0.07 * len(label) + 0.6 for label in lines]
    room = figure.get_figwidth()
    across = max(1, len(lines) if sum(widths) < room else int(room / max(widths)))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(lines) / across))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=across)
    _title(figure, section.titled("Mean and range over the seeds"))
    return figure


def _title(figure: Figure, title: str) -> None:
    figure.suptitle(textwrap.fill(title, int(12 * figure.get_figwidth())), size=10)
