"""Gets rid of UPCAST and UNROLL ranges. Those along contiguous memory become lanes, and the rest copies of code."""

from __future__ import annotations

import functools

from tgd.compiler.ir.ops import CLOSERS, INDEX, VOID, AxisType, Lanes, Op
from tgd.compiler.ir.uop import UOp, as_index, substitute
from tgd.compiler.kernel.ranges import reindex
from tgd.compiler.kernel.survey import Survey, extent
from tgd.compiler.linear import stride
from tgd.compiler.rewrite import PatternMatcher, UPat, graph_rewrite, rule
from tgd.compiler.simplify import simplify

_SIDE_BY_SIDE = (AxisType.UPCAST, AxisType.UNROLL)
_WIDTHS = (2, 4, 8, 16)


def expand(ast: UOp) -> UOp:
    while True:
        survey = Survey(ast)
        scores = {axis: _lane_score(survey, axis) for axis in survey.of_type(*_SIDE_BY_SIDE)}
        if not scores or scores[best := max(scores, key=scores.__getitem__)] <= (0, 0):
            return simplify(graph_rewrite(ast, UNROLL))
        ast = _vectorise(survey, best)


def _is_contiguous(access: UOp, axis: UOp) -> bool:
    is_masked = access.op is Op.LOAD and len(access.src) > 2 and axis in access.src[2].ranges
    return not is_masked and stride(access.src[1], axis) == 1


def _lane_score(survey: Survey, axis: UOp) -> tuple[int, int]:
    """How well a range would do as lanes. The accesses in the innermost loops count first."""
    varying = [node for node in survey.nodes if axis in node.ranges and node is not axis]
    if extent(axis).arg not in _WIDTHS or any(node.shape or node.op is Op.RANGE for node in varying):
        return 0, 0
    accesses = [node for node in varying if node.op in (Op.LOAD, Op.STORE)]
    if any(access.arg > 1 for access in accesses):
        return 0, 0
    votes = {access: 1 if _is_contiguous(access, axis) else -1 for access in accesses}
    inner = [vote for access, vote in votes.items() if any(r.arg.type is AxisType.REDUCE for r in access.ranges)]
    return sum(inner), sum(votes.values()) + (not accesses)


def _vectorise(survey: Survey, axis: UOp) -> UOp:
    width: int = extent(axis).arg
    done: dict[UOp, UOp] = {}

    def at_lane(node: UOp, lane: int) -> UOp:
        return substitute(node, {axis: as_index(lane)})

    for node in survey.nodes:
        src = tuple([done[source] for source in node.src])
        if node is axis:
            result = UOp(Op.VECTOR, INDEX, tuple(map(as_index, range(width))))
        elif node.op in CLOSERS and axis in node.src[1:]:
            rest = [done[other] for other in node.src[1:] if other is not axis]
            result = (
                src[0].end(*rest) if node.op is Op.END else _across(src[0].reduce(node.arg, *rest), node.arg, width)
            )
        elif node.op is Op.PREFETCH:
            result = at_lane(node, 0)
        elif axis not in node.ranges or node.op not in (Op.LOAD, Op.STORE):
            result = node.with_src(src)
        elif _is_contiguous(node, axis):
            result = UOp(node.op, node.dtype, (src[0], at_lane(node.src[1], 0), *src[2:]), width)
        elif node.op is Op.LOAD:
            result = UOp(Op.VECTOR, node.dtype, tuple(at_lane(node, lane) for lane in range(width)))
        else:
            stores = (node.with_src((src[0], at_lane(node.src[1], n), _lanes(src[2], n, 1))) for n in range(width))
            result = UOp(Op.GROUP, VOID, tuple(stores))
        done[node] = result
    return done[survey.nodes[-1]]


def _lanes(vector: UOp, start: int, width: int) -> UOp:
    """A scalar stands for a vector with that value in every lane."""
    return UOp(Op.LANES, vector.dtype, (vector,), Lanes(start, width)) if vector.shape else vector


def _across(vector: UOp, op: Op, width: int) -> UOp:
    while width := width // 2:
        vector = _lanes(vector, 0, width).apply(op, _lanes(vector, width, width))
    return vector


@rule(UPat(CLOSERS, name="closer"))
def copy_for_each_turn(closer: UOp) -> UOp | None:
    """The copies of a reduction keep its ranges, so they will share its loops."""
    axis = next((axis for axis in reversed(closer.src[1:]) if axis.arg.type in _SIDE_BY_SIDE), None)
    if axis is None:
        return None
    rest = [other for other in closer.src[1:] if other is not axis]
    inside = rest if closer.op is Op.REDUCE else [other for other in rest if axis in other.ranges]
    copies = [reindex(closer, {axis: as_index(turn)}, inside) for turn in range(extent(axis).arg)]
    copies = [copy if inside else copy.src[0] for copy in copies]
    if closer.op is Op.REDUCE:
        return functools.reduce(lambda total, copy: total.apply(closer.arg, copy), copies)
    return UOp(Op.GROUP, VOID, tuple(copies)).end(*(other for other in rest if other not in inside))


UNROLL = PatternMatcher([copy_for_each_turn])
