"""Counts a kernel's arithmetic and memory traffic, from its loops before any option repeats a part of them."""

from __future__ import annotations

from collections import Counter, defaultdict

from tgd.compiler.ir.ops import ARITHMETIC, INDEX, Op
from tgd.compiler.ir.uop import UOp, as_index, toposort
from tgd.compiler.kernel.analysis import KernelAnalysis, extent, pointer
from tgd.compiler.simplify import simplify
from tgd.runtime.items import Estimates

_FREE = frozenset({Op.CAST, Op.BITCAST})


def estimate(ast: UOp) -> Estimates:
    analysis = KernelAnalysis(ast)
    work: Counter[frozenset[UOp]] = Counter()
    for node in analysis.nodes:
        if node.op is Op.REDUCE:
            work[node.ranges.union(node.src[1:])] += 1
        elif node.op in ARITHMETIC and node.op not in _FREE and node.src[-1].dtype is not INDEX:
            work[node.ranges] += 1
    operations = sum((_turns(ranges) * count for ranges, count in work.items()), start=as_index(0))
    # An element that is loaded again comes from a cache, so each buffer counts at most once in each direction.
    touched: defaultdict[tuple[UOp, Op], UOp] = defaultdict(lambda: as_index(0))
    for access in analysis.accesses:
        if pointer(access).op is Op.PARAM:
            touched[pointer(access), access.op] += _turns(access.src[1].ranges)
    sizes = (count.minimum(param.arg.size) * param.dtype.itemsize for (param, _), count in touched.items())
    return Estimates(simplify(operations).to_expr(), simplify(sum(sizes, start=as_index(0))).to_expr())


def _turns(ranges: frozenset[UOp]) -> UOp:
    total = as_index(1)
    for size in map(extent, ranges):
        if not any(node.op is Op.LOAD for node in toposort([size])):  # one that is data counts as a single turn
            total *= size.hi if size.ranges else size
    return total
