"""Maps a kernel's GLOBAL and LOCAL ranges onto the three dimensions of a launch, and holds it to a device's limits."""

from __future__ import annotations

import math
from typing import NamedTuple

from tgd.compiler.ir.ops import AxisType, Op
from tgd.compiler.ir.uop import UOp, as_index
from tgd.compiler.kernel.analysis import KernelAnalysis, extent, size_in_bytes
from tgd.compiler.kernel.ranges import reindex
from tgd.compiler.simplify import simplify
from tgd.runtime.devices import DeviceInfo, format_bytes
from tgd.runtime.errors import KernelOptError

_MAX_OUTER_GROUPS = 65_535  # along the second and the third dimension, on NVIDIA's GPUs. OpenCL has no query for it
_MAX_PRIVATE = 2 << 20  # bytes for a work-group. A CPU's driver puts them on its thread's stack


class Grid(NamedTuple):
    """The ranges by dimension. The innermost range is dimension 0, along which neighbours run together."""

    groups: list[UOp]
    items: list[UOp]

    @property
    def local_size(self) -> tuple[int, ...]:
        rank = max(len(self.groups), len(self.items), 1)
        return (*(int(extent(axis).arg) for axis in self.items), *[1] * rank)[:rank]

    @property
    def global_size(self) -> list[UOp]:
        counts = [*map(extent, self.groups), *[as_index(1)] * 3]
        return [simplify(count.maximum(0) * size) for count, size in zip(counts, self.local_size)]


def fit_grid(ast: UOp, info: DeviceInfo) -> UOp:
    """Folds GLOBAL ranges into one another, until there are three that the device can launch."""
    while True:
        groups = grid_of(ast).groups
        if len(groups) > 3:
            inner, outer = groups[-2:]
        elif info.kind == "gpu" and any(extent(axis).hi > _MAX_OUTER_GROUPS for axis in groups[1:]):
            inner, outer = groups[:2]
        else:
            return ast
        both = UOp.range(simplify(extent(outer) * extent(inner)), -1 - len(groups), AxisType.GLOBAL)
        values = {outer: both // extent(inner), inner: both % extent(inner)}
        ranges = [both if axis is outer else axis for axis in ast.src[0].src[1:] if axis is not inner]
        ast = simplify(ast.with_src((reindex(ast.src[0], values, ranges),)))


def grid_of(ast: UOp) -> Grid:
    ranges = ast.src[0].src[1:] if ast.src[0].op is Op.END else ()
    groups = [axis for axis in reversed(ranges) if axis.arg.type is AxisType.GLOBAL]
    items = sorted((axis for axis in ranges if axis.arg.type is AxisType.LOCAL), key=lambda axis: axis.arg.number)
    return Grid(groups, items)


def check_limits(ast: UOp, info: DeviceInfo) -> None:
    size = grid_of(ast).local_size
    if len(size) > 3 or math.prod(size) > info.max_work_group or any(n > m for n, m in zip(size, info.max_work_items)):
        limits = f"{info.max_work_group} work-items, and {info.max_work_items[:3]} by dimension"
        raise KernelOptError(f"a work-group of {size} is past the limits of {info.name}: {limits}")
    scratches = KernelAnalysis(ast).scratches
    local = sum(size_in_bytes(scratch) for scratch in scratches if scratch.arg.is_local)
    private = (sum(map(size_in_bytes, scratches)) - local) * math.prod(size)
    for kind, used, limit in (("local", local, info.local_memory), ("private", private, _MAX_PRIVATE)):
        if used > limit:
            needs = f"a work-group needs {format_bytes(used)} of {kind} memory"
            raise KernelOptError(f"{needs}, and {info.name} has {format_bytes(limit)}")
