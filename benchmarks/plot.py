"""Each result against its target, as bars."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Result


def plot(results: Sequence[Result], path: Path) -> None:
    shown = [result for result in reversed(results) if result.margin]
    figure = Figure(figsize=(11, 1 + 0.25 * len(shown)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        range(len(shown)),
        [(result.margin or 1) - 1 for result in shown],
        left=1,
        color=["tab:blue" if result.is_met else "tab:orange" for result in shown],
        tick_label=[f"{result.work} ({result.reference.partition(':')[0]})" for result in shown],
    )
    axes.bar_label(bars, [f"{result.figure}, for {result.target}" for result in shown], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="times better than the target")
    axes.margins(x=0.3, y=0.01)
    figure.savefig(path)
