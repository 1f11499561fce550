"""Products of integers on a CPU, whose weights are in panels: each lane is an output, and each block has a scale."""

from __future__ import annotations

from tgd.compiler.heuristics.builder import OptsBuilder
from tgd.compiler.ir.ops import AxisType, Op, OptOps
from tgd.compiler.ir.uop import toposort
from tgd.compiler.kernel.analysis import extent, step_along
from tgd.compiler.kernel.groups import turns

_AHEAD = 4 << 10  # bytes of the weights to ask for before they are needed
_ROWS = 128  # in a work-item, at most, so that they stay in the cache from one panel to the next


def tile_dots(builder: OptsBuilder, lanes: int, registers: int) -> bool:
    """Whether the kernel is one for this."""
    analysis = builder.analysis
    blocks = [closer for closer in analysis.reductions if closer.src[0].op is Op.DOT]
    if not blocks:
        return False
    weights = [next(node for node in toposort(block.src[0].src[:1]) if node.op is Op.LOAD) for block in blocks]
    grid, words = analysis.of_type(AxisType.GLOBAL), [axis for block in blocks for axis in block.src[1:]]
    rows = [axis for axis in grid if axis not in weights[0].ranges]
    for axis in words:
        builder.apply(OptOps.UNROLL, axis.arg.number, extent(axis).hi)
    for axis in grid:
        if step_along(weights[0], axis) == 1:
            builder.widen(axis.arg.number, lanes, as_lanes=True)
    for axis in [] if rows else builder.analysis.of_type(AxisType.REDUCE):
        builder.apply(OptOps.PREFETCH, axis.arg.number, _AHEAD // (4 * lanes * turns(words[:1])))
    if rows:
        # As a loop, the rows that fill no tile are done one by one, and a tile's addresses are a fixed way apart.
        loop = builder.analysis.next_number
        builder.apply(OptOps.LOOP, rows[-1].arg.number, min(extent(rows[-1]).hi, _ROWS))
        builder.widen(loop, registers // 4)
    return True
