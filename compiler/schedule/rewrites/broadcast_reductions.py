"""A reduction along an axis that only repeats one value needs no loop: a sum is a product, and a maximum that value."""

from __future__ import annotations

from tgd.compiler.ir.arguments import Fold, StridedSlice
from tgd.compiler.ir.ops import ARITHMETIC, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.sizes import lower, product
from tgd.runtime import dtypes

_AXIS_BY_AXIS = ARITHMETIC | {Op.EXPAND, Op.MARK, Op.FILL, Op.SLICE}
_SEEN_THROUGH = _AXIS_BY_AXIS | {Op.PERMUTE, Op.RESHAPE, Op.WINDOW}


class BroadcastReductions:
    def __init__(self) -> None:
        self._varying: dict[UOp, frozenset[int]] = {}  # the axes along which a node may change, counted from the end

    def folded(self, node: UOp) -> UOp:
        if node.op is not Op.FOLD or node.arg.op is Op.MUL:
            return node
        [source], shape = node.src, node.src[0].shape
        varying = self._varies_along(source)
        same = [
            at for at in node.arg.axes if at - len(shape) not in varying and shape[at] != 1 and lower(shape[at]) > 0
        ]
        if not same:
            return node
        sizes = tuple(1 if at in same else size for at, size in enumerate(shape))
        result = UOp(Op.SLICE, node.dtype, (source,), StridedSlice((0,) * len(shape), (1,) * len(shape), sizes))
        if others := tuple(at for at in node.arg.axes if at not in same):
            result = UOp(Op.FOLD, node.dtype, (result,), Fold(node.arg.op, others))
        if node.arg.op is not Op.ADD or node.dtype is dtypes.bool:
            return result
        return result * UOp(Op.SIZE, node.dtype, (), product(shape[at] for at in same))

    def _varies_along(self, root: UOp) -> frozenset[int]:
        known = self._varying
        for node in toposort([root], lambda node: node not in known and node.op in _SEEN_THROUGH):
            if node in known:
                continue
            rank = len(node.shape)
            if node.op in _AXIS_BY_AXIS:
                known[node] = frozenset().union(*[known[source] for source in node.src])
            elif node.op is Op.PERMUTE:
                known[node] = frozenset(node.arg.index(at + rank) - rank for at in known[node.src[0]])
            elif node.op in _SEEN_THROUGH and not known[node.src[0]]:
                known[node] = frozenset()
            else:
                known[node] = frozenset(at - rank for at, size in enumerate(node.shape) if size != 1)
        return known[root]
