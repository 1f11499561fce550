"""Gets rid of UPCAST and UNROLL ranges. Those along contiguous memory become lanes, and the rest copies of code."""

from __future__ import annotations

import functools
import itertools

from tgd.compiler.ir.ops import CLOSERS, INDEX, VOID, AxisType, Lanes, Op
from tgd.compiler.ir.uop import UOp, as_index, substitute, toposort
from tgd.compiler.kernel.analysis import SIDE_BY_SIDE, WIDTHS, KernelAnalysis, condition, extent, pointer, step_along
from tgd.compiler.kernel.ranges import reindex
from tgd.compiler.rewrite import PatternMatcher, UPat, graph_rewrite, rule
from tgd.compiler.simplify import simplify

_NO_LANES = (0, 0, 0)


def expand(ast: UOp) -> UOp:
    while True:
        analysis = KernelAnalysis(ast)
        scores = {axis: _lane_score(analysis, axis) for axis in analysis.of_type(*SIDE_BY_SIDE)}
        if not scores or scores[best := max(scores, key=scores.__getitem__)] <= _NO_LANES:
            return simplify(graph_rewrite(ast, UNROLL))
        ast = _vectorise(analysis, best)


def _lane_score(analysis: KernelAnalysis, axis: UOp) -> tuple[int, int, int]:
    """How well a range would do as lanes. The accesses in the innermost loops count first, and then its width."""
    varying = [node for node in analysis.nodes if axis in node.ranges and node is not axis]
    if extent(axis).arg not in WIDTHS or any(node.shape or node.op in (Op.RANGE, Op.SCRATCH) for node in varying):
        return _NO_LANES
    accesses = [node for node in varying if node.op in (Op.LOAD, Op.STORE)]
    is_of_dot = any(closer.src[0].op is Op.DOT and axis in closer.src[1:] for closer in analysis.reductions)
    if is_of_dot and any(step_along(access, axis) != 1 for access in accesses):
        return _NO_LANES  # its copies are joined into one
    if any(access.arg > 1 for access in accesses):
        return _NO_LANES
    # Each lane's index is computed apart, which would repeat any stores that it comes after.
    addressing = toposort([part for access in accesses for part in (access.src[1], condition(access))])
    if any(node.op is Op.STORE and axis in node.ranges for node in addressing):
        return _NO_LANES
    # In filling or reading a tile, one side that is contiguous is enough.
    against = 0 if any(pointer(access).op is Op.SCRATCH for access in accesses) else -1
    votes = {access: 1 if step_along(access, axis) == 1 else against for access in accesses}
    inner = [vote for access, vote in votes.items() if any(r.arg.type is AxisType.REDUCE for r in access.ranges)]
    return sum(inner), extent(axis).arg * (sum(inner) > 0), sum(votes.values()) + (not accesses)


def _vectorise(analysis: KernelAnalysis, axis: UOp) -> UOp:
    width: int = extent(axis).arg
    done: dict[UOp, UOp] = {}

    def at_lane(node: UOp, lane: int) -> UOp:
        return substitute(node, {axis: as_index(lane)})

    def scalar_access(access: UOp, src: tuple[UOp, ...], lane: int) -> UOp:
        value = [lanes_from(src[2], lane, 1)] if access.op is Op.STORE else []
        masks = [at_lane(mask, lane) for mask in access.src[2 + len(value) :]]
        return access.with_src((src[0], at_lane(access.src[1], lane), *value, *masks))

    for node in analysis.nodes:
        src = tuple([done[source] for source in node.src])
        if node is axis:
            result = UOp(Op.VECTOR, INDEX, tuple(map(as_index, range(width))))
        elif node.op in CLOSERS and axis in node.src[1:]:
            rest = [done[other] for other in node.src[1:] if other is not axis]
            is_end = node.op is Op.END
            result = src[0].end(*rest) if is_end else _across(src[0].reduce(*rest, op=node.arg), node.arg, width)
        elif node.op is Op.PREFETCH:
            result = at_lane(node, 0)
        elif axis not in node.ranges or node.op not in (Op.LOAD, Op.STORE):
            result = node.with_src(src)
        elif step_along(node, axis) == 1:
            result = UOp(node.op, node.dtype, (src[0], at_lane(node.src[1], 0), *src[2:]), width)
        else:
            each = tuple(scalar_access(node, src, lane) for lane in range(width))
            result = UOp(Op.VECTOR if node.op is Op.LOAD else Op.GROUP, node.dtype, each)
        done[node] = result
    return done[analysis.nodes[-1]]


def lanes_from(vector: UOp, start: int, width: int) -> UOp:
    """A scalar stands for a vector with that value in every lane."""
    return UOp(Op.LANES, vector.dtype, (vector,), Lanes(start, width)) if vector.shape else vector


def _across(vector: UOp, op: Op, width: int) -> UOp:
    while width := width // 2:
        vector = lanes_from(vector, 0, width).apply(op, lanes_from(vector, width, width))
    return vector


@rule(UPat(CLOSERS, name="closer"))
def copy_for_each_turn(closer: UOp) -> UOp | None:
    """The copies of a reduction keep its ranges, so they will share its loops."""
    axis = next((axis for axis in reversed(closer.src[1:]) if axis.arg.type in SIDE_BY_SIDE), None)
    if axis is None:
        return None
    rest = [other for other in closer.src[1:] if other is not axis]
    # Loops keep their order, since what comes before an inner one must not be moved into it.
    inside = rest if closer.op is Op.REDUCE else list(itertools.dropwhile(lambda r: axis not in r.ranges, rest))
    copies = [reindex(closer, {axis: as_index(turn)}, inside) for turn in range(extent(axis).arg)]
    copies = [copy if inside else copy.src[0] for copy in copies]
    if closer.op is Op.REDUCE:
        return functools.reduce(lambda total, copy: total.apply(closer.arg, copy), copies)
    return UOp(Op.GROUP, VOID, tuple(copies)).end(*(other for other in rest if other not in inside))


UNROLL = PatternMatcher([copy_for_each_turn])
