"""Reads memory that runs across a CPU's lanes a square at a time, which is transposed in registers."""

from __future__ import annotations

from collections.abc import Iterator

from tgd.compiler.ir.ops import VOID, AxisType, Op, Scratch
from tgd.compiler.ir.uop import UOp, as_index, substitute, toposort
from tgd.compiler.kernel.analysis import SIDE_BY_SIDE, WIDTHS, KernelAnalysis, condition, extent, step_along
from tgd.compiler.kernel.groups import position, turns
from tgd.compiler.simplify import TRUE, simplify
from tgd.runtime import dtypes


def fill_by_squares(tile: UOp, operand: UOp, axes: list[UOp], numbers: Iterator[int]) -> UOp | None:
    """The tile is laid out along `axes`: those of the sum, any others, and the lanes. None if it does not apply."""
    summed, lanes = [axis for axis in axes if axis.arg.type is AxisType.STAGE], axes[-1]
    others, side, depth = axes[len(summed) : -1], lanes.hi + 1, turns(summed)
    if lanes.arg.type not in SIDE_BY_SIDE or side not in WIDTHS or depth < side or operand.dtype.itemsize != 4:
        return None
    along = UOp.range(depth, next(numbers), AxisType.LOOP)
    digits = {axis: along // turns(summed[at + 1 :]) % (axis.hi + 1) for at, axis in enumerate(summed)}
    value = simplify(substitute(operand, digits))
    loads = [node for node in toposort([value]) if node.op is Op.LOAD and along in node.ranges]
    if not loads or any(step_along(load, along) != 1 for load in loads):
        return None

    loops = {axis: UOp.range(extent(axis), next(numbers), AxisType.LOOP) for axis in others}
    step = UOp.range(-(-depth // side), next(numbers), AxisType.LOOP)
    start = (step * side).minimum(depth - side)  # the last square may overlap the one before
    row, column = (UOp.range(side, next(numbers), AxisType.UPCAST) for _ in range(2))
    square = UOp(Op.SCRATCH, operand.dtype, (), Scratch(-1 - tile.arg.number, side * side, is_local=False))
    value = substitute(value, loops | {lanes: row, along: start + column})
    square = square.after(square.load(row * side + column).store(value).end(row, column))
    vectors = _transposed([UOp(Op.LOAD, operand.dtype, (square, as_index(n * side)), side) for n in range(side)])
    width, offset = turns(axes[len(summed) :]), position(list(loops.values())) * side
    stores = [
        UOp(Op.STORE, VOID, (tile, (start + n) * width + offset, vector), side) for n, vector in enumerate(vectors)
    ]
    return UOp.group(*stores).end(*loops.values(), step)


def load_by_squares(ast: UOp) -> UOp:
    """For a kernel with no sum and a square tile, with stores along one side and some loads along the other."""
    analysis = KernelAnalysis(ast)
    sides = analysis.of_type(AxisType.UPCAST)
    if analysis.reductions or analysis.is_in_place or analysis.scratches or len(sides) != 2:
        return ast
    lanes, across = sides if step_along(analysis.stores[0], sides[0]) == 1 else sides[::-1]
    if extent(lanes) is not extent(across) or (side := lanes.hi + 1) not in WIDTHS:
        return ast

    def turned(number: int, load: UOp) -> UOp:
        starts = (substitute(load.src[1], {lanes: as_index(n), across: as_index(0)}) for n in range(side))
        vectors = _transposed([UOp(Op.LOAD, load.dtype, (load.src[0], start), side) for start in starts])
        square = UOp(Op.SCRATCH, load.dtype, (), Scratch(number, side * side, is_local=False))
        stores = [UOp(Op.STORE, VOID, (square, as_index(n * side), vector), side) for n, vector in enumerate(vectors)]
        return square.after(UOp.group(*stores)).load(across * side + lanes)

    plain = (load for load in analysis.loads if load.dtype is not dtypes.bool and condition(load) is TRUE)
    loads = [load for load in plain if step_along(load, across) == 1 and step_along(load, lanes) not in (0, 1, None)]
    return simplify(substitute(ast, {load: turned(number, load) for number, load in enumerate(loads)}))


def _transposed(rows: list[UOp]) -> list[UOp]:
    """Each round moves one bit of a row's number into that of a lane, and one the other way."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [UOp(Op.INTERLEAVE, pair[0].dtype, pair, high) for pair in zip(rows, rows[half:]) for high in (0, 1)]
    return rows
