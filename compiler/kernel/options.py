"""Applies an option, or says why it does not apply. Whatever is applied leaves the kernel's result as it was."""

from __future__ import annotations

from collections.abc import Callable

from tgd.compiler.affine import stride
from tgd.compiler.ir.ops import CLOSERS, VOID, AxisType, Op, Opt, OptOps
from tgd.compiler.ir.uop import UOp, substitute
from tgd.compiler.kernel.analysis import SIDE_BY_SIDE, KernelAnalysis, extent, pointer
from tgd.compiler.kernel.groups import turns
from tgd.compiler.kernel.ranges import rebuild
from tgd.compiler.kernel.splits import divides, pad, split, split_among
from tgd.compiler.kernel.tensor_cores import use_tensor_cores
from tgd.compiler.simplify import simplify
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import KernelOptError

APPLIES_TO = {
    OptOps.UPCAST: (AxisType.GLOBAL, AxisType.LOOP),
    OptOps.UNROLL: (AxisType.REDUCE, AxisType.STAGE),
    OptOps.LOCAL: (AxisType.GLOBAL,),
    OptOps.LOOP: (AxisType.GLOBAL,),
    OptOps.GROUP: (AxisType.REDUCE, AxisType.LOOP),
    OptOps.GROUPTOP: (AxisType.REDUCE, AxisType.LOOP),
    OptOps.STAGE: (AxisType.REDUCE,),
    OptOps.PADTO: (AxisType.GLOBAL, AxisType.LOOP, AxisType.REDUCE),
    OptOps.SWAP: (AxisType.GLOBAL,),
    OptOps.TC: (AxisType.REDUCE,),
    OptOps.PREFETCH: (AxisType.GLOBAL, AxisType.LOOP, AxisType.REDUCE),
}
_MAX_COPIES = 64  # by one option
_MAX_SIDE_BY_SIDE = 1024  # by all of them
_MAX_AMOUNT = 1 << 20


def apply_opt(ast: UOp, opt: Opt, info: DeviceInfo) -> UOp:
    analysis = KernelAnalysis(ast)
    try:
        if not (isinstance(opt, Opt) and isinstance(opt.op, OptOps) and type(opt.axis) is type(opt.amount) is int):
            raise KernelOptError("an option is an Opt of an OptOps and two ints")
        return simplify(_apply(analysis, opt, _find(analysis, opt.op, opt.axis), info))
    except KernelOptError as reason:
        raise KernelOptError(f"{opt}: {reason}") from None


def _find(analysis: KernelAnalysis, op: OptOps, number: int) -> UOp:
    if (axis := analysis.axis(number)) is None:
        raise KernelOptError(f"the kernel has no axis {number}, only {[axis.arg.number for axis in analysis.axes]}")
    if op not in (OptOps.PADTO, OptOps.PREFETCH) and analysis.carries(axis):
        raise KernelOptError("each turn of that loop depends on the one before")
    if axis.arg.type not in APPLIES_TO[op]:
        kinds = " or ".join(kind.name for kind in APPLIES_TO[op])
        raise KernelOptError(f"it applies to a {kinds} axis, and axis {number} is {axis.arg.type.name}")
    return axis


def _apply(analysis: KernelAnalysis, opt: Opt, axis: UOp, info: DeviceInfo) -> UOp:
    op, number, amount = opt
    if op is OptOps.SWAP:
        other = _find(analysis, op, amount)
        swap, end = {axis: other, other: axis}, analysis.ast.src[0]
        return analysis.ast.with_src((end.with_src(tuple(swap.get(source, source) for source in end.src)),))
    if op is OptOps.TC:
        return use_tensor_cores(analysis, axis, amount, info)
    least = 1 if op is OptOps.PREFETCH else 2
    is_masked = op in (OptOps.PADTO, OptOps.GROUP, OptOps.GROUPTOP)
    most = _MAX_AMOUNT if is_masked or op is OptOps.PREFETCH else extent(axis).hi
    if not least <= amount <= most:
        raise KernelOptError(f"it needs an amount from {least} to {most}")
    if op is OptOps.PREFETCH:
        return _prefetch(analysis, axis, amount)
    if op is OptOps.PADTO:
        return _in_closers(analysis, number, lambda closer, axis: pad(closer, axis, amount)[0])
    inner = UOp.range(amount, analysis.next_number, AxisType.GROUP if is_masked else AxisType[op.name])
    _check_split(analysis, axis, inner)
    if is_masked:
        return _in_closers(
            analysis, number, lambda closer, axis: split_among(closer, axis, inner, op is OptOps.GROUPTOP)
        )
    if op is OptOps.STAGE:
        return _in_closers(analysis, number, lambda closer, axis: _stage(closer, axis, inner))
    return _in_closers(analysis, number, lambda closer, axis: split(closer, axis, inner))


def _check_split(analysis: KernelAnalysis, axis: UOp, inner: UOp) -> None:
    amount, kind = inner.hi + 1, inner.arg.type
    if kind in SIDE_BY_SIDE:
        nests = {node.ranges for node in analysis.nodes if axis in node.ranges}
        copies = max((turns([other for other in nest if other.arg.type in SIDE_BY_SIDE]) for nest in nests), default=1)
        if amount > _MAX_COPIES or amount * copies > _MAX_SIDE_BY_SIDE:
            raise KernelOptError("it would copy the code too many times")
        if axis.arg.type is AxisType.GLOBAL and analysis.is_in_place and not divides(amount, axis):
            raise KernelOptError(f"it would update some of {extent(axis)} elements twice: use PADTO first")
    shared = [scratch for scratch in analysis.scratches if scratch.arg.is_local]
    if kind in SIDE_BY_SIDE and any(axis in scratch.ranges for scratch in shared):
        raise KernelOptError("it would copy the kernel's local memory, and its barriers")
    if kind in (AxisType.LOCAL, AxisType.GROUP) and shared:
        raise KernelOptError("the kernel has local memory, so it keeps the work-group that it was written for")
    if kind is AxisType.GROUP and analysis.is_in_place:
        raise KernelOptError("the kernel reads what it writes, which several work-items would then share")
    if kind is AxisType.GROUP and any(other.hi != inner.hi for other in analysis.of_type(kind)):
        raise KernelOptError("all of a kernel's GROUP axes run on the same work-items, so they need the same amount")
    if kind is AxisType.GROUP and any(node.op is Op.MMA for node in analysis.nodes):
        raise KernelOptError("tensor cores already share the reduction among work-items")


def _in_closers(analysis: KernelAnalysis, number: int, change: Callable[[UOp, UOp], UOp]) -> UOp:
    """Changes each node that ends the axis. An uneven split has left several."""

    def visit(_: UOp, node: UOp) -> UOp:
        ranges = node.src[1:] if node.op in CLOSERS else ()
        axis = next((axis for axis in ranges if axis.arg.number == number), None)
        return node if axis is None else change(node, axis)

    return rebuild(analysis.nodes, visit)


def _stage(closer: UOp, axis: UOp, inner: UOp) -> UOp:
    later = [other for other in closer.src[closer.src.index(axis, 1) + 1 :] if other.arg.type is AxisType.REDUCE]
    if any(other.ranges != {other} for other in later):
        raise KernelOptError("a tile needs ranges of fixed extents")
    staged = {other: UOp.range(extent(other), other.arg.number, AxisType.STAGE) for other in later}
    return split(substitute(closer, staged), axis, inner)


def _prefetch(analysis: KernelAnalysis, axis: UOp, ahead: int) -> UOp:
    streams = analysis.streams or [load for load in analysis.loads if pointer(load) not in analysis.written]

    def change(original: UOp, node: UOp) -> UOp:
        if original not in streams or not (step := stride(original.src[1], axis)):
            return node
        memory, index, *condition = node.src
        return node.with_src((memory.after(UOp(Op.PREFETCH, VOID, (memory, index + step * ahead))), index, *condition))

    return rebuild(analysis.nodes, change)
