"""Runs every measurement, and shows the results as tables or as a plot."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tgd.bench import compute, links
from tgd.client.cluster import Cluster
from tgd.runtime.devices import format_bytes
from tgd.runtime.files.atomic import naming

Report = dict[str, Any]

VERSION = 1
_TITLES = {
    "devices": "Devices",
    "latency": "Replay a kernel and read it",
    "client_copies": "Client to device, and back",
    "collectives": "Collectives",
    "matmul": "Matmul, float32",
    "training": "Data-parallel training",
}
_UNITS = {"_gb_s": " GB/s", "_us": " µs", "_ms": " ms", "gflop_s": "GFLOP/s"}


def measure(cluster: Cluster, max_bytes: int, announce: Callable[[str, int, int], object]) -> Report:
    devices, report = cluster.devices, dict[str, Any](version=VERSION)
    width = min(1024, max(64, 1 << (max_bytes // 16).bit_length() // 2))
    sizes = sorted({max_bytes, *(size for size in (4 << 10, 64 << 10, 1 << 20, 16 << 20) if size < max_bytes)})
    sections: dict[str, Callable[[], list[links.Row]]] = {
        "devices": lambda: [
            {"device": str(d), "name": d.name, "kind": d.kind, "bytes": d.memory_total} for d in devices
        ],
        "latency": lambda: [links.latency(device) for device in devices],
        "client_copies": lambda: [links.client_copies(cluster, device, max_bytes) for device in devices],
        "device_copies": lambda: [row for device in devices for row in links.device_copies(cluster, device, max_bytes)],
        "collectives": lambda: [row for size in sizes if devices[1:] for row in links.collective_sweep(cluster, size)],
        "matmul": lambda: [compute.matmul(cluster, device, width) for device in devices],
        "training": lambda: list(compute.training_scaling(cluster, width, 4 * width)),
    }
    for done, (name, section) in enumerate(sections.items()):
        announce(f"measuring {name.replace('_', ' ')}", done, len(sections))
        report[name] = section()
    report["collectives"].sort(key=lambda row: row["name"])
    return report


def show(report: Report) -> None:
    console, numbers = Console(), {row["device"]: str(at) for at, row in enumerate(report["devices"])}

    def cell(key: str, value: Any) -> Text:
        return Text(
            format_bytes(value) if key == "bytes" else _figure(value) if isinstance(value, float) else str(value)
        )

    def table(title: str, rows: list[links.Row]) -> None:
        shown = Table(*map(_heading, rows[0]), title=title, title_justify="left", min_width=len(title))
        for column, value in zip(shown.columns, rows[0].values()):
            column.justify, column.overflow = "left" if isinstance(value, str) else "right", "fold"
        for row in rows:
            shown.add_row(*(cell(*entry) for entry in row.items()))
        console.print(shown)

    table(_TITLES["devices"], [{"#": numbers[row["device"]], **row} for row in report["devices"]])
    for name, title in list(_TITLES.items())[1:]:
        if rows := report[name]:
            table(title, [row | {"device": numbers[row["device"]]} if "device" in row else row for row in rows])
        if name == "client_copies":
            matrix = [
                {"from": str(at), **{f"to {to}": r for to, r in enumerate(rates)}}
                for at, rates in enumerate(_matrix(report))
            ]
            table("Device to device, GB/s", matrix)


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4.2), layout="constrained")
    sweep, copies, scaling = figure.subplots(1, 3)
    for name in dict.fromkeys(row["name"] for row in report["collectives"]):
        points = [(row["bytes"], row["busbw_gb_s"]) for row in report["collectives"] if row["name"] == name]
        sweep.loglog(*zip(*points), marker="o", label=name)
        sweep.legend()
    sweep.set(title="Collectives", xlabel="bytes", ylabel="bus bandwidth, GB/s")
    ticks = range(len(report["devices"]))
    figure.colorbar(copies.imshow(_matrix(report), vmin=0), label="GB/s")
    copies.set(title="Device to device", xlabel="to", ylabel="from", xticks=ticks, yticks=ticks)
    counts = [row["devices"] for row in report["training"]]
    scaling.plot(counts, counts, linestyle=":", color="grey", label="ideal")
    scaling.plot(counts, [row["speedup"] for row in report["training"]], marker="o", label="measured")
    scaling.set(title="Data-parallel training", xlabel="devices", ylabel="speed-up", xticks=counts, ylim=0)
    scaling.legend()
    with naming(path):
        figure.savefig(path)


def _matrix(report: Report) -> list[list[float]]:
    names = [row["device"] for row in report["devices"]]
    return [[row["gb_s"] for row in report["device_copies"] if row["from"] == name] for name in names]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _heading(key: str) -> str:
    for suffix, unit in _UNITS.items():
        key = key.removesuffix(suffix) + unit if key.endswith(suffix) else key
    return key
