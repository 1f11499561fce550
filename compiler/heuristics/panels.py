"""Large products and convolutions on a CPU.

A work-item copies a panel of one operand, a few vectors wide, to local memory, and then multiplies many rows of the
other by it. Whatever its layout was, the panel is contiguous and stays in the core's own cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tgd.compiler.heuristics.builder import OptsBuilder, contiguity, inner_loads, is_narrow, is_native, shared_bytes
from tgd.compiler.ir.ops import AxisType, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import condition, extent, static_extent, step_along
from tgd.compiler.kernel.groups import turns

_LEAST_WORK = 1 << 21  # multiplications. Below this, a large tile takes longer to compile than it will ever save
_LEAST_ROWS = 16  # that pay for a panel, where there would be no vectors without it
_MANY_ROWS = 256  # that pay for one anyway, if the operand does not fit the cache
_SOME_ROWS = 64  # that pay for one where it is cheap to fill, or other tiles are small
_LEAST_DEPTH = 16
_PAGE = 1024  # elements
_AHEAD = 16  # turns


class _Layout(NamedTuple):
    columns: UOp
    rows: list[UOp]  # the axes of the grid that the panel is the same along
    is_packed: bool = False  # its buffer is in panels already


def tile_in_panels(builder: OptsBuilder, lanes: int, registers: int) -> bool:
    """Whether the kernel is one for this."""
    analysis = builder.analysis
    reduced, grid = analysis.of_type(AxisType.REDUCE), analysis.of_type(AxisType.GLOBAL)
    if not all(map(static_extent, reduced)) or any(not closer.ranges.issubset(grid) for closer in analysis.reductions):
        return False
    depth = sum(turns(closer.src[1:]) for closer in analysis.reductions)
    if depth < _LEAST_DEPTH or depth * turns(grid) < _LEAST_WORK or (layout := _find_layout(builder, lanes)) is None:
        return False
    columns, rows, is_packed = layout
    # The panel shares the cache with the rows that pass through it.
    itemsize = max(closer.dtype.itemsize for closer in analysis.reductions)
    room = builder.info.target.cache * 5 // 8 // (depth * lanes * max(itemsize, 4))
    if not room or builder.widen(columns.arg.number, lanes, as_lanes=True) == 1:
        return False
    # Where each step of the sum is on another page of the rows, no CPU foresees it. A tall tile uses more of a line.
    steps = [step_along(load, reduced[-1]) or 0 for load in inner_loads(analysis) if rows[-1] in load.ranges]
    is_tall = not is_narrow(builder.info) and max(steps, default=0) >= _PAGE
    vectors = builder.widen(columns.arg.number, min(2 if is_tall else registers // 8, room))
    height = min((registers - 4) // max(vectors, 2), 16 if is_tall else 8)
    if is_native(builder.info):  # the panel's vectors and a row's element need registers too, or clang spills the sums
        height = min((registers - max(vectors, 2) - 2) // max(vectors, 2), 16 if is_tall else 8)
    for axis in reversed(rows):
        height //= builder.widen(axis.arg.number, height)
    if is_tall:
        builder.apply(OptOps.PREFETCH, reduced[-1].arg.number, _AHEAD)
    for closer in () if is_packed else analysis.reductions:
        builder.apply(OptOps.STAGE, closer.src[1].arg.number, extent(closer.src[1]).hi)
    _loop_over_rows(builder, [axis.arg.number for axis in rows], turns(rows))
    return True


def _find_layout(builder: OptsBuilder, lanes: int) -> _Layout | None:
    analysis, narrow = builder.analysis, is_narrow(builder.info)
    loads, grid, reduced = inner_loads(analysis), analysis.of_type(AxisType.GLOBAL), analysis.of_type(AxisType.REDUCE)

    # With few registers any other tile is small, and in C a panel is filled with vectors whichever way it lies.
    is_eager = narrow or is_native(builder.info)

    def filled(axis: UOp) -> float:
        return extent(axis).hi / (extent(axis).hi + -extent(axis).hi % lanes)

    def usual(axis: UOp) -> int:
        """Of an extent that varies. Where other tiles are nearly as good as a panel, it takes no risk."""
        return max((extent(axis).lo + extent(axis).hi) // 2 if is_eager else extent(axis).lo, 1)

    def loads_along(axis: UOp) -> list[UOp]:
        return [load for load in loads if axis in load.ranges]

    has_vectors = any(contiguity(loads_along(axis), axis) > 0 and filled(axis) > 0.7 for axis in (*grid, *reduced))
    # A window's own loops are too short for vectors, and it walks the image in strides. A panel mends both.
    is_window = any(len(c.src) > 2 and extent(c.src[-1]).hi < _LEAST_DEPTH for c in analysis.reductions)
    found = []
    for axis in grid:
        panel = loads_along(axis)
        rows = [other for other in grid if all(other not in load.ranges for load in panel)]
        if not panel or len(panel) == len(loads) or not static_extent(axis) or filled(axis) < 0.85:
            continue
        if (reuse := math.prod(map(usual, rows))) < _LEAST_ROWS:
            continue
        # Masked elements are copied one by one. AVX-512 masks the rows' loads for less, but other CPUs would branch.
        if not narrow and any(axis in condition(load).ranges for load in panel) and turns(reduced) > reuse:
            continue
        steps = [(step_along(load, axis), min(step_along(load, r) or math.inf for r in reduced)) for load in panel]
        if extent(axis).hi <= 4 * lanes and all(step == (1, extent(axis).hi) for step in steps):
            is_plain = contiguity(analysis.stores, axis) > 0 and not is_native(builder.info)
            return None if is_plain else _Layout(axis, rows, is_packed=True)
        is_large = reuse >= _MANY_ROWS and shared_bytes(loads, rows[-1]) >= builder.info.target.cache
        pays = is_large or (is_eager and reuse >= _SOME_ROWS)
        if is_window or not has_vectors or (pays and contiguity(analysis.stores, axis) > 0):
            found.append(_Layout(axis, rows))
    return max(found, key=lambda layout: contiguity(analysis.stores, layout.columns), default=None)


def _loop_over_rows(builder: OptsBuilder, numbers: list[int], rows: int) -> None:
    """A work-item takes as many rows as leaves enough work-items for the cores, since each packs its own panel."""
    tiles = math.prod(map(builder.size, numbers))
    panels, cores = turns(builder.analysis.of_type(AxisType.GLOBAL)) // tiles, builder.info.compute_units
    blocks = max(min(-(-4 * cores // panels), rows // _MANY_ROWS), min(-(-cores // panels), rows // _LEAST_ROWS), 1)
    wanted = -(-tiles // blocks)
    for number in reversed(numbers):
        if (amount := min(wanted, builder.size(number))) > 1:
            builder.apply(OptOps.LOOP, number, amount)
        wanted = -(-wanted // max(amount, 1))
