"""A profile's summary as text, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from tgd.client.cluster.events.host_names import shortened
from tgd.client.profiling.costs import Cost, Kernel, Route
from tgd.client.profiling.summary import Shares, Summary, percent
from tgd.runtime.devices import format_bytes

_ROWS, _LINES = 10, 3  # the most kernels or routes, and the most lines under a kernel


def tabulate(summary: Summary) -> str:
    total = sum(device.compute for device in summary.devices)
    kernels = [row for kernel in summary.kernels[:_ROWS] for row in _kernel_rows(kernel, total)]
    routes = [_route_row(route, summary) for route in summary.routes[:_ROWS]]
    devices = [_device_row(device, summary) for device in summary.devices]
    tables = [
        _table(["kernel", "calls", "time", "share", "GFLOP/s", "GB/s", "line"], kernels),
        _table(["transfer", "count", "bytes", "mean time, sender to receiver", "GB/s", ""], routes),
        _table(["device", "compute", "transfer", "driver", "waits for peer", "for client", ""], devices),
    ]
    return "\n\n".join([f"Profile of {_duration(summary.seconds)}", *filter(None, tables), summary.bottleneck])


def _kernel_rows(kernel: Kernel, total: float) -> Iterator[list[str]]:
    def figures(cost: Cost) -> list[str]:
        time = _duration(cost.seconds), percent(cost.seconds, total)
        return [f"{cost.calls:,}", *time, f"{cost.gflops:.1f}", f"{cost.gbps:.1f}"]

    count = len(kernel.lines)
    if count == 1:
        yield [kernel.name, *figures(kernel), kernel.line]
        return
    yield [kernel.name, *figures(kernel), f"{count} lines" + f", the costliest {_LINES}" * (count > _LINES) + ":"]
    for cost in kernel.lines[:_LINES]:
        yield ["", *figures(cost), f"  {cost.line}"]


def _route_row(route: Route, summary: Summary) -> list[str]:
    name = shortened(f"{route.source} to {route.target}", summary.hosts)
    mean, rate = route.seconds / route.transfers, route.bytes / max(route.seconds * 1e9, 1)
    return [name, f"{route.transfers:,}", format_bytes(route.bytes), _duration(mean), f"{rate:.3g}", ""]


def _device_row(device: Shares, summary: Summary) -> list[str]:
    parts = device.compute, device.transfer, device.driver, device.peer, device.client
    return [shortened(device.name, summary.hosts), *(percent(part, summary.seconds) for part in parts), ""]


def _table(titles: list[str], rows: list[list[str]]) -> str:
    """The first and the last column are text, and the others figures."""
    widths = [max(map(len, column)) for column in zip(titles, *rows)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]] for row in (titles, *rows)]
    return "\n".join("  ".join(line).rstrip() for line in lines) if rows else ""


def _duration(seconds: float) -> str:
    if seconds < 1e-4:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"
