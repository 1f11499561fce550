"""Keeps a row of a costly function on a CPU's stack, where a kernel would sum it and then compute it again."""

from __future__ import annotations

from collections.abc import Sequence

from tgd.compiler.ir.ops import AxisType, Op, Opt, OptOps, Scratch
from tgd.compiler.ir.uop import UOp, substitute
from tgd.compiler.kernel.analysis import KernelAnalysis, extent
from tgd.compiler.simplify import simplify

_LONGEST = 1 << 16  # elements
_IN_ONE_WORK_ITEM = (OptOps.UNROLL, OptOps.LOOP, OptOps.PREFETCH)


def keep_summed_row(loops: UOp, opts: Sequence[Opt]) -> UOp:
    """As softmax does with its exponentials. The ranges stay as they are, so the options mean what they meant."""
    analysis = KernelAnalysis(loops)
    if analysis.scratches or analysis.is_in_place or len(along := analysis.of_type(AxisType.LOOP)) != 1:
        return loops
    [again] = along
    if any(opt.op not in _IN_ONE_WORK_ITEM and (opt.op, opt.axis) != (OptOps.UPCAST, again.arg.number) for opt in opts):
        return loops
    for total in analysis.reductions:
        term, axis, *others = total.src
        if others or term.op is not Op.MATH or extent(axis) is not extent(again) or again.hi >= _LONGEST:
            continue
        if again not in term.ranges and (twin := simplify(substitute(term, {axis: again}))) in analysis.nodes:
            row = UOp(Op.SCRATCH, term.dtype, (), Scratch(0, again.hi + 1, is_local=False))
            kept = total.with_src((row.after(row.load(axis).store(term)).load(axis), axis))
            return substitute(loops, {total: kept, twin: row.after(kept).load(again)})
    return loops
