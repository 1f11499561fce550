"""Gives a kernel the ranges that suit its memory accesses, whatever shapes its tensors had."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from tgd.compiler.affine import Linear
from tgd.compiler.ir.ops import CLOSERS, INDEX, AxisType, Op
from tgd.compiler.ir.uop import UOp, as_index, substitute
from tgd.compiler.kernel.analysis import KernelAnalysis, extent, static_extent
from tgd.compiler.simplify import simplify


def tidy_ranges(ast: UOp) -> UOp:
    """Afterwards the ranges are numbered from 0, in the order of `KernelAnalysis.axes`, unless options name them."""
    ast = simplify(ast)
    for change in (_split_divided, _merge_contiguous) if ast.arg.opts is None else (_split_divided,):
        while (changed := change(KernelAnalysis(ast))) is not None:
            ast = simplify(changed)
    if ast.arg.opts is not None:
        return ast
    analysis = KernelAnalysis(ast)
    numbers = {axis: number for number, axis in enumerate(analysis.axes)}

    def renumber(node: UOp, rebuilt: UOp) -> UOp:
        return UOp.range(rebuilt.src[0], numbers[node], node.arg.type) if node in numbers else rebuilt

    return simplify(rebuild(analysis.nodes, renumber))


def rebuild(order: Sequence[UOp], change: Callable[[UOp, UOp], UOp]) -> UOp:
    """Calls `change` once for each node, with that node rebuilt on its changed sources. Returns the last result."""
    done: dict[UOp, UOp] = {}
    for node in order:
        done[node] = change(node, node.with_src(tuple([done[source] for source in node.src])))
    return done[order[-1]]


def reindex(closer: UOp, values: dict[UOp, UOp], ranges: Sequence[UOp]) -> UOp:
    """The closer over other ranges, with `values` in the place of the ones that it had."""
    body, *new_ranges = substitute(UOp(Op.GROUP, src=(closer.src[0], *ranges)), values).src
    return closer.with_src((body, *new_ranges))


def _replace(analysis: KernelAnalysis, values: dict[UOp, UOp], new: Sequence[UOp]) -> UOp:
    def change(_: UOp, node: UOp) -> UOp:
        if node.op not in CLOSERS or not any(axis in values for axis in node.src[1:]):
            return node
        at = min(node.src.index(axis, 1) for axis in values)
        return reindex(node, values, (*node.src[1:at], *new, *node.src[at + len(values) :]))

    return rebuild(analysis.nodes, change)


def _split_divided(analysis: KernelAnalysis) -> UOp | None:
    """A range that is used as r // c or r % c is really two."""
    for node in analysis.nodes:
        if node.op in (Op.IDIV, Op.MOD) and node.src[0].op is Op.RANGE and node.src[1].op is Op.CONST:
            axis, inner_size = node.src[0], node.src[1].arg
            is_splittable = inner_size > 0 and axis.arg.type is not AxisType.LOCAL
            if is_splittable and simplify(extent(axis) % inner_size) is as_index(0):
                outer = UOp.range(simplify(extent(axis) // inner_size), axis.arg.number, axis.arg.type)
                inner = UOp.range(inner_size, analysis.next_number, axis.arg.type)
                return _replace(analysis, {axis: outer * inner_size + inner}, (outer, inner))
    return None


def _merge_contiguous(analysis: KernelAnalysis) -> UOp | None:
    """Two nested ranges that only ever appear as outer * size + inner are really one."""
    sums = {
        source
        for node in analysis.nodes
        if node.op not in CLOSERS and not _is_linear_step(node)
        for source in node.src
        if source.dtype is INDEX
    }
    forms = [Linear.of(index).terms for index in sums]
    for closer in analysis.closers:
        for outer, inner in pairwise(closer.src[1:]):
            size = static_extent(inner)
            if (
                size
                and outer.arg.type is inner.arg.type is not AxisType.LOCAL
                and all(f.get(outer, 0) == f.get(inner, 0) * size for f in forms)
            ):
                merged = UOp.range(simplify(extent(outer) * size), analysis.next_number, outer.arg.type)
                return _replace(analysis, {outer: as_index(0), inner: merged}, (merged,))
    return None


def _is_linear_step(node: UOp) -> bool:
    return node.dtype is INDEX and (node.op is Op.ADD or (node.op is Op.MUL and node.src[1].op is Op.CONST))
