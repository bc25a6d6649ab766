"""The benchmarks' pictures, each drawn from the rows of its JSON file alone."""

from harness import Row, times
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, PEER = "#1f6fb4", "#c4c9d0"


def _figure(width: float, height: float, panels: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def throughput(rows: list[Row]) -> Figure:
    """Our time and the fastest peer's, on the widest input of the first n."""
    rows = [row for row in rows if row["n"] == rows[0]["n"]]
    widest = max(rows, key=lambda row: row["d"])
    rows = [row for row in rows if all(row[k] == widest[k] for k in ("d", "dtype", "kind"))]
    rows = [row for row in rows if row["best"]] or rows
    groups = {
        "Rules": [row for row in rows if not row["is_attack"] and "+" not in row["name"]],
        "Chains and attacks": [row for row in rows if row["is_attack"] or "+" in row["name"]],
    }
    groups = {title: group for title, group in groups.items() if group}
    figure, axes = _figure(12, 1.8 + 0.24 * max(map(len, groups.values())), len(groups))
    figure.suptitle(f"{widest['n']} updates of {widest['d']:,} numbers, {widest['dtype']}")
    for panel, (title, group) in zip(axes, groups.items(), strict=True):
        group.sort(key=lambda row: row["speedup"] or 0)
        names, ours = [row["name"] for row in group], [1000 * row["seconds"] for row in group]
        peers = [1000 * (row["best"] or row)["seconds"] for row in group]
        panel.hlines(names, ours, peers, color=PEER, linewidth=2, zorder=1)
        panel.scatter(ours, names, color=OURS, label="ddp_byz", zorder=3)
        panel.scatter(peers, names, color="gray", label="fastest of ByzFL, ByzPy and krum")
        for row, end in zip(group, map(max, ours, peers), strict=True):
            panel.text(1.2 * end, row["name"], times(row["speedup"]), va="center", fontsize=9)
        floor = 1000 * widest["mean_seconds"]
        panel.axvline(floor, color="black", linestyle=":", linewidth=1, label="x.mean(0)")
        panel.set(title=title, xscale="log", xlabel="milliseconds a call")
        panel.set_xlim(right=3 * max(*ours, *peers))
        panel.tick_params(labelsize=9)
    axes[0].legend(loc="lower right", frameon=False, fontsize=9)
    return figure


def scaling(rows: list[Row]) -> Figure:
    """Time against d and against n, each where the other has its commonest value."""
    figure, axes = _figure(11, 4.5, 2)
    rows = [row for row in rows if (row["dtype"], row["kind"]) == ("float32", "tensor")]
    for panel, (moving, fixed) in zip(axes, ["dn", "nd"], strict=True):
        values = [row[fixed] for row in rows]
        common = max(values, key=values.count, default=0)
        line = sorted((row for row in rows if row[fixed] == common), key=lambda row: row[moving])
        for index, name in enumerate(dict.fromkeys(row["name"] for row in rows)):
            own = {row[moving]: row for row in line if row["name"] == name}
            ours = {size: 1000 * row["seconds"] for size, row in own.items()}
            peer = {size: 1000 * row["best"]["seconds"] for size, row in own.items() if row["best"]}
            panel.plot(list(ours), list(ours.values()), f"C{index}o-", label=name)
            panel.plot(list(peer), list(peer.values()), f"C{index}--")
        floor = {row[moving]: 1000 * row["mean_seconds"] for row in line}
        panel.plot(list(floor), list(floor.values()), "k:", label="x.mean(0)")
        panel.set(xscale="log", yscale="log", xlabel=moving, ylabel="milliseconds a call")
        panel.set_title(f"{fixed} = {common:,}; dashed: the fastest peer")
    axes[0].legend(frameon=False, fontsize=9)
    return figure
