"""A GPU wants many small work-items in groups, with neighbours loading neighbouring elements, 16 bytes at a time."""

from __future__ import annotations

from tgd.compiler.heuristics.builder import OptsBuilder, contiguity, inner_loads
from tgd.compiler.ir.ops import AxisType, Op, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import KernelAnalysis, extent, pointer, size_in_bytes, static_extent
from tgd.compiler.kernel.groups import WARP, turns
from tgd.compiler.kernel.launch import grid_of
from tgd.compiler.kernel.matmuls import FEW_ROWS
from tgd.compiler.kernel.splits import divides

_LANES = 4
_GROUP = 256
_VECTOR = 16  # bytes
_ITEMS_PER_UNIT = 1024  # that keep a compute unit busy while some of them wait for memory
_DEPTH = 16  # of a staged tile


def shape(builder: OptsBuilder) -> None:
    analysis = builder.analysis
    if _stream_matrix(builder):
        return
    if analysis.reductions and (sides := _sides_of_product(analysis)):
        if not (len(analysis.reductions) == 1 and _use_tensor_cores(builder, *sides)):
            _tile_product(builder, *sides)
    elif not (analysis.reductions and _share_reductions(builder)):
        _spread_elements(builder)


def _power_below(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _add_items(builder: OptsBuilder, op: OptOps, number: int, most: int) -> int:
    """Gives the work-group another dimension, as far as the device has room for it, and returns its size."""
    info, analysis = builder.info, builder.analysis
    taken = analysis.of_type(AxisType.LOCAL) + analysis.of_type(AxisType.GROUP)[:1]
    if len(taken) >= 3:
        return 1
    room = min(min(_GROUP, info.max_work_group) // turns(taken), info.max_work_items[len(taken)])
    amount = min(_power_below(min(most, room)), builder.size(number))
    return amount if builder.apply(op, number, amount) else 1


def _upcast(builder: OptsBuilder, axis: UOp, most: int) -> None:
    """By an amount that divides the axis, or else by a mask at its end, so that no two work-items overlap."""
    number, size = axis.arg.number, static_extent(axis)
    amount = next((n for n in (most, most // 2) if n > 1 and size and size % n == 0), None)
    if amount or (extent(axis).hi >= 4 * most and builder.apply(OptOps.PADTO, number, most)):
        builder.apply(OptOps.UPCAST, number, amount or most)


def _as_vectors(builder: OptsBuilder, axis: UOp, itemsize: int) -> None:
    """Takes 16 bytes of such elements at a time, or else four of them, if that divides the axis."""
    amounts = (max(_VECTOR // itemsize, _LANES), _LANES)
    if amount := next((n for n in amounts if divides(n, axis)), None):
        builder.widen(axis.arg.number, amount, as_lanes=True)


def _stream_matrix(builder: OptsBuilder) -> bool:
    """A product of few rows, or of quantised weights, reads its matrix once. A warp or more takes each row of that."""
    analysis, loads = builder.analysis, inner_loads(builder.analysis)
    blocks = [closer for closer in analysis.reductions if closer.src[0].op is Op.DOT]
    sums, grid = [closer for closer in analysis.reductions if closer not in blocks], analysis.of_type(AxisType.GLOBAL)
    is_plain = all(len(closer.src) == 2 and closer.ranges.issubset(grid) for closer in sums)
    if not (loads and sums and is_plain) or analysis.is_in_place or analysis.of_type(AxisType.LOOP):
        return False
    matrix = max(loads, key=lambda load: size_in_bytes(pointer(load)))
    rows, outputs = ([axis for axis in grid if (axis in matrix.ranges) is is_own] for is_own in (False, True))
    are_few = turns(rows) <= FEW_ROWS
    if not (outputs and (blocks or (are_few and all(_is_long_dot(closer, loads, outputs[-1]) for closer in sums)))):
        return False
    for axis in (axis for block in blocks for axis in block.src[1:]):
        builder.apply(OptOps.UNROLL, axis.arg.number, extent(axis).hi)
    for closer in () if blocks else sums:
        _as_vectors(builder, closer.src[1], matrix.dtype.itemsize)
    for axis in rows if are_few else ():
        builder.widen(axis.arg.number, extent(axis).hi)
    most = max(builder.info.compute_units * _ITEMS_PER_UNIT // turns(outputs), WARP)
    amount = _group(builder, [closer.src[1] for closer in sums], most)
    _add_items(builder, OptOps.LOCAL, outputs[-1].arg.number, _GROUP // 2 // amount)
    return True


def _is_long_dot(total: UOp, loads: list[UOp], outputs: UOp) -> bool:
    """Whether it runs along memory, and multiplies by something that all the outputs share."""
    along = [load for load in loads if total.src[1] in load.ranges]
    is_long = extent(total.src[1]).hi >= _LANES * WARP and contiguity(along, total.src[1]) == len(along)
    return is_long and total.src[0].op is Op.MUL and any(outputs not in load.ranges for load in along)


def _group(builder: OptsBuilder, axes: list[UOp], most: int) -> int:
    """Deals the turns of these reductions out to so many work-items at most, and returns to how many."""
    first, *others = sorted((axis.arg.number for axis in axes), key=builder.size, reverse=True)
    amount = _add_items(builder, OptOps.GROUP, first, min(most, _power_below(builder.size(first))))
    for number in others:
        builder.apply(OptOps.GROUP, number, amount)
    return amount


def _sides_of_product(analysis: KernelAnalysis) -> tuple[UOp, UOp] | None:
    """Two axes of the grid that each share some loads which the other does not: a matmul's rows and columns."""
    loads = inner_loads(analysis)
    grid = [axis for axis in analysis.of_type(AxisType.GLOBAL) if extent(axis).hi >= _LANES]

    def is_shared_by(axis: UOp, other: UOp) -> bool:
        return any(axis not in load.ranges and other in load.ranges for load in loads)

    pairs = [(a, b) for at, b in enumerate(grid) for a in grid[:at] if is_shared_by(a, b) and is_shared_by(b, a)]
    return pairs[-1] if pairs and not analysis.of_type(AxisType.LOOP) else None


def _use_tensor_cores(builder: OptsBuilder, rows: UOp, columns: UOp) -> bool:
    inner = max(builder.analysis.reductions[0].src[1:], key=lambda axis: extent(axis).hi)
    if min(extent(axis).hi for axis in (rows, columns, inner)) < 16 or not builder.apply(
        OptOps.TC, inner.arg.number, 0
    ):
        return False
    for axis, copies in ((columns, 4), (rows, 2)):
        if (left := builder.analysis.axis(axis.arg.number)) is not None:
            _upcast(builder, left, copies)
        _add_items(builder, OptOps.LOCAL, axis.arg.number, 2)
    return True


def _tile_product(builder: OptsBuilder, rows: UOp, columns: UOp) -> None:
    """Each work-item has a tile of results in registers, and its group has tiles of the operands in local memory."""
    reductions = builder.analysis.reductions
    # A side of a tile has at most 64 elements, of at most 8 bytes.
    room = builder.info.local_memory // (64 * 8 * len(inner_loads(builder.analysis)))
    for axis in (columns, rows):
        _upcast(builder, axis, _LANES)
    sides = [_add_items(builder, OptOps.LOCAL, axis.arg.number, 16) for axis in (columns, rows)]
    is_uniform = not any(extent(axis).ranges for reduction in reductions for axis in reduction.src[1:])
    for reduction in reductions if is_uniform and max(sides) > 1 else ():
        if reduction.ranges >= {rows, columns} and turns(reduction.src[1:]) >= _DEPTH:
            _stage(builder, reduction.src[1:], min(room, 2 * _DEPTH))


def _stage(builder: OptsBuilder, axes: tuple[UOp, ...], room: int) -> None:
    """Takes whole trailing axes, such as a convolution's window, and a run of the axis before them."""
    for at, axis in enumerate(axes):
        if all(map(static_extent, axes[at + 1 :])) and 2 * (inside := turns(axes[at + 1 :])) <= room:
            amount = min(max(_power_below(min(room, _DEPTH) // inside), 2), extent(axis).hi)
            builder.apply(OptOps.STAGE, axis.arg.number, amount)
            return


def _share_reductions(builder: OptsBuilder) -> bool:
    """Has a group share each reduction, if it runs along memory or there are too few results to fill the device."""
    analysis, info = builder.analysis, builder.info
    loads, grid, rows = inner_loads(analysis), analysis.of_type(AxisType.GLOBAL), analysis.of_type(AxisType.LOOP)
    own = [closer for closer in analysis.reductions if closer.ranges.issubset(grid)]

    def merit(axis: UOp) -> tuple[bool, int]:
        return extent(axis).hi >= WARP, contiguity(loads, axis)

    axes = [max(reversed(closer.src[1:]), key=merit) for closer in own]
    if not axes or analysis.is_in_place or len(own) < len(analysis.reductions) or any(map(analysis.carries, rows)):
        return False
    longest = max(extent(axis).hi for axis in axes)
    is_along = all(contiguity([load for load in loads if axis in load.ranges], axis) > 0 for axis in axes)
    is_short_of_work = turns(grid) < info.compute_units * _ITEMS_PER_UNIT
    if longest < WARP or not (is_along or is_short_of_work or rows):
        return False
    if not is_along and grid and not rows:
        # Neighbours take neighbouring columns, and the rest of the group shares each column.
        _add_items(builder, OptOps.LOCAL, grid[-1].arg.number, WARP)
    for axis in [*axes, *rows[-1:]] if is_along and longest >= _LANES * WARP else ():
        _as_vectors(builder, axis, max(load.dtype.itemsize for load in loads))
    amount = _group(builder, axes, _GROUP)
    for axis in rows[-1:]:
        builder.apply(OptOps.GROUP, axis.arg.number, amount)
    if grid and is_along:
        _add_items(builder, OptOps.LOCAL, grid[-1].arg.number, _GROUP // 2 // amount)
    return True


def _spread_elements(builder: OptsBuilder) -> None:
    analysis = builder.analysis
    along = [axis for axis in analysis.of_type(AxisType.GLOBAL, AxisType.LOOP) if contiguity(analysis.stores, axis) > 0]
    if along and contiguity(analysis.accesses, axis := along[-1]) > 0:
        _as_vectors(
            builder, axis, max(access.dtype.itemsize for access in analysis.loads + [s.src[2] for s in analysis.stores])
        )
    grid = grid_of(builder.analysis.ast).groups
    is_transposing = len(grid) > 1 and contiguity(builder.analysis.loads, grid[1]) > 0
    for at, axis in enumerate(grid):
        _add_items(builder, OptOps.LOCAL, axis.arg.number, 16 if is_transposing and not at else _GROUP)
