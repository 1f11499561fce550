"""A CPU wants one work-item to hold a tile of full-width vectors in registers, and to load along contiguous memory."""

from __future__ import annotations

import math

from tgd.compiler.heuristics.builder import OptsBuilder, contiguity, inner_loads, is_native, shared_bytes
from tgd.compiler.heuristics.dots import tile_dots
from tgd.compiler.heuristics.panels import tile_in_panels
from tgd.compiler.ir.ops import AxisType, Op, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import KernelAnalysis, extent, pointer, size_in_bytes, static_extent, step_along
from tgd.compiler.kernel.groups import turns

_WORK_PER_ITEM = 4096  # elements; below this, a CPU driver spends more on starting a work-item than in it
_SQUARE = 16
_STRIP = 64  # elements of each row, for a work-item that sums down columns
_WINDOW = 64  # elements
_WORTH_UNROLLING = 1 << 17  # turns; for fewer, it takes longer to compile than it will ever save
_CACHED = 64 << 10  # bytes; a smaller buffer is probably in a cache already
_PAGE = 4 << 10
_AHEAD = 6 << 10  # bytes of a stream to ask for before they are needed


def shape(builder: OptsBuilder) -> None:
    lanes = min(max(builder.info.target.lanes, 4), 16)
    if builder.analysis.of_type(AxisType.REDUCE) and not builder.analysis.of_type(AxisType.LOOP):
        registers = builder.info.target.registers
        if tile_dots(builder, lanes, registers) or tile_in_panels(builder, lanes, registers):
            return
        if not _stream_short_rows(builder, lanes):
            _tile_reduction(builder, lanes, accumulators=registers // 2)
            _prefetch_streams(builder)
    else:
        _vectorise_rows(builder, lanes)
    _coarsen(builder)


def _is_large(analysis: KernelAnalysis) -> bool:
    """Whether it is worth more code to make the kernel faster."""
    return max(turns(access.ranges) for access in analysis.accesses) >= _WORTH_UNROLLING


def _large_streams(analysis: KernelAnalysis) -> list[UOp]:
    return [load for load in analysis.streams if size_in_bytes(pointer(load)) > _CACHED]


def _stream_short_rows(builder: OptsBuilder, lanes: int) -> bool:
    """Multiplies a large matrix by a vector a row at a time, if its rows are short. Returns whether it is so.

    The rows of a tile would share pages, and a CPU foresees only one run of memory in each page.
    """
    analysis = builder.analysis
    streams, loads, axes = _large_streams(analysis), inner_loads(analysis), analysis.of_type(AxisType.REDUCE)
    if not 0 < len(streams) < len(loads) or len(axes) > len(analysis.reductions):
        return False
    itemsize = streams[0].dtype.itemsize
    is_along = all(step_along(load, axis) == 1 for axis in axes for load in loads if axis in load.ranges)
    if not (is_along and all(4 * lanes <= (static_extent(axis) or 0) < _PAGE // itemsize for axis in axes)):
        return False
    for number in [axis.arg.number for axis in axes]:
        width = builder.widen(number, lanes, as_lanes=True) * builder.widen(number, 4)
        builder.apply(OptOps.PREFETCH, number, _AHEAD // (width * itemsize))
    return True


def _tile_reduction(builder: OptsBuilder, lanes: int, accumulators: int) -> None:
    """Vectors along the contiguous axis, and a tile over the axes along which loads are shared."""
    analysis = builder.analysis
    outputs, reduced = analysis.of_type(AxisType.GLOBAL), analysis.of_type(AxisType.REDUCE)
    loads = inner_loads(analysis)

    def merit(axis: UOp) -> tuple[float, int]:
        filled = min(extent(axis).hi, lanes) / lanes
        score = contiguity([load for load in loads if axis in load.ranges], axis)
        return filled * min(score, 1), contiguity(analysis.stores, axis) if axis in outputs else 1

    best = max(reversed(outputs + reduced), key=merit)
    has_vectors = merit(best)[0] > 0 if best in outputs else merit(best)[0] >= 0.5
    if not has_vectors and _unroll_window(builder):
        return
    shared = [axis for axis in outputs if any(axis not in load.ranges for load in loads)]
    # An axis is worth more the larger the operand is whose loads it shares.
    shared.sort(key=lambda axis: (min(extent(axis).hi, 4), shared_bytes(loads, axis)), reverse=True)
    if merit(best)[0] > 0 and best in outputs:
        width = builder.widen(best.arg.number, lanes, as_lanes=True)
        others = [axis for axis in shared if axis is not best]
        vectors = accumulators // 4 if others else min(_strip(builder, best) // lanes, accumulators)
        accumulators //= builder.widen(best.arg.number, vectors) if width > 1 else 1
        shared = others
    elif merit(best)[0] > 0:
        for closer in analysis.closers:
            if closer.op is Op.REDUCE:
                builder.widen(max(reversed(closer.src[1:]), key=merit).arg.number, lanes, as_lanes=True)
    tiled: list[UOp] = []
    for axis in shared:
        # A second axis only helps if it shares other loads than the first.
        is_new = all(any(axis not in load.ranges and other in load.ranges for load in loads) for other in tiled)
        if is_new and (amount := builder.widen(axis.arg.number, min(4, accumulators))) > 1:
            accumulators //= amount
            tiled.append(axis)
    _keep_large_operand_near(builder, loads)


def _strip(builder: OptsBuilder, columns: UOp) -> int:
    """A wider one is read faster, so long as each core gets a few."""
    has_many = extent(columns).hi >= 4 * _STRIP * 4 * builder.info.compute_units
    return 4 * _STRIP if is_native(builder.info) and has_many else _STRIP


def _unroll_window(builder: OptsBuilder) -> bool:
    """Unrolls short reductions whole, if they are. A driver then vectorises the loop over a row, padding and all."""
    analysis = builder.analysis
    reduced, grid = analysis.of_type(AxisType.REDUCE), analysis.of_type(AxisType.GLOBAL)
    size = sum(turns(closer.src[1:]) for closer in analysis.reductions)
    if not all(map(static_extent, reduced)) or size > _WINDOW or size * turns(grid) < _WORTH_UNROLLING:
        return False
    for axis in reversed(reduced):
        builder.apply(OptOps.UNROLL, axis.arg.number, extent(axis).hi)
    return True


def _keep_large_operand_near(builder: OptsBuilder, loads: list[UOp]) -> None:
    """Neighbouring work-items should share the largest operand, so that it passes through the cache once."""
    grid = [axis.arg.number for axis in builder.analysis.of_type(AxisType.GLOBAL)]
    original = {axis.arg.number: axis for load in loads for axis in load.ranges}
    if len(grid) > 1:
        best = max(
            reversed(grid), key=lambda number: shared_bytes(loads, original[number]) if number in original else 0
        )
        if best != grid[-1]:
            builder.apply(OptOps.SWAP, best, grid[-1])


def _vectorise_rows(builder: OptsBuilder, lanes: int) -> None:
    """For elementwise kernels, and those whose work-items reduce a row and then go along it."""
    analysis = builder.analysis
    is_tuned = is_native(builder.info) and _is_large(analysis)
    for closer in analysis.closers:
        if closer.op is Op.REDUCE and contiguity(analysis.loads, closer.src[-1]) >= 0:
            builder.widen(number := closer.src[-1].arg.number, lanes, as_lanes=True)
            if is_tuned and builder.size(number) >= 16:  # or each turn would wait for the last one's result
                builder.apply(OptOps.UNROLL, number, 4)
    if is_tuned and (sums := [axis.arg.number for axis in analysis.of_type(AxisType.REDUCE)]):
        # The first pass over a row would wait for memory, so the last asks for the next row.
        builder.apply(OptOps.PREFETCH, sums[-1], builder.size(sums[-1]))
    along = [axis for axis in analysis.of_type(AxisType.GLOBAL, AxisType.LOOP) if contiguity(analysis.stores, axis) > 0]
    if not along:
        return
    if contiguity(analysis.accesses, axis := along[-1]) <= 0:
        _transpose_in_blocks(builder, axis, lanes)
        return
    number, size = axis.arg.number, static_extent(axis)
    if axis.arg.type is AxisType.GLOBAL and (size is None or size % lanes) and extent(axis).hi >= lanes:
        # As a loop, it can end in a scalar tail.
        number = builder.analysis.next_number
        builder.apply(OptOps.LOOP, axis.arg.number, min(_WORK_PER_ITEM, extent(axis).hi))
    builder.widen(number, lanes, as_lanes=True)


def _transpose_in_blocks(builder: OptsBuilder, written: UOp, lanes: int) -> None:
    """Where loads run along another axis than stores, a square of both uses whole cache lines on either side."""
    read = [axis for axis in builder.analysis.of_type(AxisType.GLOBAL) if contiguity(builder.analysis.loads, axis) > 0]
    if read and written.arg.type is AxisType.GLOBAL and min(extent(read[-1]).hi, extent(written).hi) >= _SQUARE:
        if is_native(builder.info) and not builder.analysis.reductions and _is_large(builder.analysis):
            for axis in (written, read[-1]):
                builder.widen(axis.arg.number, lanes, as_lanes=True)
            builder.apply(OptOps.LOOP, written.arg.number, min(builder.size(written.arg.number), 4 * _SQUARE // lanes))
            return
        builder.apply(OptOps.LOOP, written.arg.number, _SQUARE)
        builder.apply(OptOps.LOOP, read[-1].arg.number, min(extent(read[-1]).hi, _WORK_PER_ITEM // _SQUARE))


def _prefetch_streams(builder: OptsBuilder) -> None:
    """A CPU foresees one long run of memory. A tile reads several short ones, and would wait at the start of each."""
    analysis = builder.analysis
    if not (streams := _large_streams(analysis)) or not analysis.of_type(AxisType.UPCAST):
        return
    load = streams[0]
    tile = math.prod(extent(axis).hi for axis in load.ranges if axis.arg.type in (AxisType.UPCAST, AxisType.UNROLL))
    inner = [axis for axis in analysis.of_type(AxisType.REDUCE) if axis in load.ranges]
    row = tile * math.prod(extent(axis).hi for axis in inner) * load.dtype.itemsize
    grid = analysis.of_type(AxisType.GLOBAL)
    if grid and analysis.of_type(AxisType.UNROLL) and row <= _CACHED:
        builder.apply(OptOps.PREFETCH, grid[-1].arg.number, max(1, _AHEAD // row))
    elif (ahead := max(1, _AHEAD // (tile * load.dtype.itemsize))) < extent(inner[-1]).hi:
        builder.apply(OptOps.PREFETCH, inner[-1].arg.number, ahead)


def _coarsen(builder: OptsBuilder) -> None:
    """Has each work-item loop over a stretch of the grid, if it would have too little to do."""
    analysis = builder.analysis
    work = max(
        math.prod(extent(a).hi for a in n.ranges if a.arg.type is not AxisType.GLOBAL) for n in analysis.accesses
    )
    for axis in reversed(analysis.of_type(AxisType.GLOBAL)):
        amount = min(_WORK_PER_ITEM // max(work, 1), extent(axis).hi)
        if amount < 2 or any(axis in other.src[0].ranges for other in analysis.of_type(AxisType.LOOP)):
            return
        builder.apply(OptOps.LOOP, axis.arg.number, amount)
        work *= amount
