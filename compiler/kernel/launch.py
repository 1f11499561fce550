"""Maps a kernel's GLOBAL and LOCAL ranges onto the three dimensions of a launch."""

from __future__ import annotations

import math
from typing import NamedTuple

from tgd.compiler.ir.ops import AxisType, Op
from tgd.compiler.ir.uop import UOp, as_index
from tgd.compiler.kernel.ranges import reindex
from tgd.compiler.kernel.survey import extent
from tgd.compiler.simplify import simplify
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import KernelOptError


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
        return [simplify(count * size) for count, size in zip(counts, self.local_size)]


def fit_grid(ast: UOp) -> UOp:
    """Folds the outer GLOBAL ranges into one, until there are three."""
    while len(groups := grid_of(ast).groups) > 3:
        end, inner, outer = ast.src[0], groups[-2], groups[-1]
        both = UOp.range(simplify(extent(outer) * extent(inner)), -1 - len(groups), AxisType.GLOBAL)
        values = {outer: both // extent(inner), inner: both % extent(inner)}
        ast = simplify(ast.with_src((reindex(end, values, (both, *end.src[3:])),)))
    return ast


def grid_of(ast: UOp) -> Grid:
    ranges = ast.src[0].src[1:] if ast.src[0].op is Op.END else ()
    groups = [axis for axis in reversed(ranges) if axis.arg.type is AxisType.GLOBAL]
    items = sorted((axis for axis in ranges if axis.arg.type is AxisType.LOCAL), key=lambda axis: axis.arg.number)
    return Grid(groups, items)


def check_grid(grid: Grid, info: DeviceInfo) -> None:
    size = grid.local_size
    if len(size) > 3 or math.prod(size) > info.max_work_group or any(n > m for n, m in zip(size, info.max_work_items)):
        raise KernelOptError(f"a work-group of {size} is past the limits of {info.name}")
