"""Takes vector arithmetic apart into lanes, for a dialect that has none. Aligned loads and stores stay whole."""

from __future__ import annotations

from tgd.compiler.ir.ops import ARITHMETIC, VOID, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import is_aligned
from tgd.compiler.kernel.passes.expand import lanes_from
from tgd.compiler.rewrite import PatternMatcher, UPat, rule


@rule(UPat(ARITHMETIC | {Op.REDUCE}, name="node"))
def compute_each_lane(node: UOp) -> UOp | None:
    if not node.shape or (node.op is Op.REDUCE and node.src[0].op is Op.MMA):
        return None
    lanes = (node.with_src(tuple(lanes_from(source, n, 1) for source in node.src)) for n in range(int(node.shape[0])))
    return UOp(Op.VECTOR, node.dtype, tuple(lanes))


@rule(UPat(Op.LANES, src=(UPat.var("vector"),), name="node"))
def pick_lanes(node: UOp, vector: UOp) -> UOp | None:
    start, width = node.arg
    if width > 1:
        return UOp(Op.VECTOR, node.dtype, tuple(lanes_from(vector, start + n, 1) for n in range(width)))
    return vector.src[start] if vector.op is Op.VECTOR else None if vector.shape else vector


@rule(UPat(Op.LOAD, name="load"))
def load_each_lane(load: UOp) -> UOp | None:
    if is_aligned(load):
        return None
    pointer, index, *condition = load.src
    return UOp(Op.VECTOR, load.dtype, tuple(pointer.load(index + n, *condition) for n in range(load.arg)))


@rule(UPat(Op.STORE, name="store"))
def store_each_lane(store: UOp) -> UOp | None:
    pointer, index, value, *condition = store.src
    if is_aligned(store):
        return None
    lanes = (
        UOp(Op.STORE, VOID, (pointer, index + n, lanes_from(value, n, 1), *condition), 1) for n in range(store.arg)
    )
    return UOp(Op.GROUP, VOID, tuple(lanes))


SCALARS = PatternMatcher([compute_each_lane, pick_lanes, load_each_lane, store_each_lane])
