"""Each result against its target, as bars: a panel for each benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.support.harness import Result


def plot(results: Mapping[str, Sequence[Result]], path: Path) -> None:
    panels = {name: shown for name, rows in results.items() if (shown := [row for row in rows if row.margin])}
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(12, 1 + 0.22 * sum(heights) + 0.4 * len(panels)), layout="constrained")
    figure.suptitle("Each result against its target: blue meets it, and orange misses it")
    for axes, (name, rows) in zip(_stacked(figure, heights), panels.items()):
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
        _draw(axes, rows)
    figure.savefig(path, dpi=120)


def _stacked(figure: Figure, heights: Sequence[int]) -> Sequence[Axes]:
    if not heights:
        return []
    column = list(figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0])
    last = column[-1]
    last.set(xscale="log", xlabel="times better than the target")
    last.xaxis.set(major_locator=LogLocator(2), minor_locator=NullLocator(), major_formatter="{x:g}×")
    return column


def _draw(axes: Axes, rows: Sequence[Result]) -> None:
    """The work and its reference stand on the left, and the measured ratio with its target on the right."""
    places, span = range(len(rows)), (len(rows) - 0.5, -0.5)
    works = [
        f"{row.work.removesuffix(', speed').replace('`', '')}  |  {row.reference.partition(':')[0]}" for row in rows
    ]
    colours = ["tab:blue" if row.is_met else "tab:orange" for row in rows]
    axes.barh(places, [(row.margin or 1) - 1 for row in rows], 0.7, left=1, color=colours, tick_label=works)
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", color="0.85")
    axes.set(ylim=span, axisbelow=True)
    axes.use_sticky_edges = False
    figures = axes.secondary_yaxis("right")
    figures.set_ticks(places, [f"{row.figure} for {row.target}" for row in rows])
    for side in (axes, figures):
        side.tick_params(axis="y", length=0, labelsize=9)
