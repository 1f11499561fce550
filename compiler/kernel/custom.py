"""Takes a kernel as a user wrote it to the form that generated ones have.

It means what its loops would mean run one after another. A range runs in parallel only where that surely gives the
same, or where it is declared LOCAL, which is the user's word that it does.
"""

from __future__ import annotations

import functools
import itertools

from tgd.compiler.constant_folding import ALGEBRA
from tgd.compiler.ir.ops import ARITHMETIC, BITWISE, CLOSERS, INDEX, AxisType, KernelInfo, Op
from tgd.compiler.ir.uop import UOp, base_of, substitute, toposort
from tgd.compiler.kernel.analysis import SIDE_BY_SIDE, KernelAnalysis, extent, pointer, separates, static_extent
from tgd.compiler.kernel.groups import leave_to_first, share_out, turns, with_work_items, work_items
from tgd.compiler.kernel.ranges import rebuild, reindex
from tgd.compiler.kernel.splits import nested
from tgd.compiler.rewrite import graph_rewrite
from tgd.compiler.simplify import SIMPLIFY, simplify
from tgd.runtime import dtypes

_TIDY = SIMPLIFY + ALGEBRA


def adopt(ast: UOp) -> UOp:
    if not isinstance(ast, UOp) or ast.op is not Op.SINK or not isinstance(ast.arg, KernelInfo):
        raise TypeError(f"a kernel's function returns its stores, ended and then .sink(), not {ast!r}")
    return _adopt(_plain(ast))


@functools.lru_cache(maxsize=256)
def _plain(ast: UOp) -> UOp:
    numbers = itertools.count()

    def plain(_: UOp, node: UOp) -> UOp:
        if node.device is not None:
            raise TypeError(f"a kernel reads only the tensors that it is given, and this one uses {node!r}")
        _check_value(node)
        if node.op is Op.SCRATCH:  # so that a kernel which is written again is the same node
            return UOp(Op.SCRATCH, node.dtype, (), node.arg._replace(number=next(numbers)))
        if node.op is Op.RANGE and extent(node).lo < 0:  # or a split would leave it a positive rest
            return node.with_src((extent(node).maximum(0),))
        return node.src[0] if node.op is Op.RESHAPE else node

    return rebuild(list(toposort([ast])), plain)


@functools.lru_cache(maxsize=256)
def outputs_of(ast: UOp) -> frozenset[int]:
    """The positions of the tensors that a kernel writes."""
    return frozenset(memory.arg.position for memory in KernelAnalysis(ast).written if memory.op is Op.PARAM)


@functools.lru_cache(maxsize=256)
def _adopt(ast: UOp) -> UOp:
    _check_ranges(KernelAnalysis(ast))
    ast = graph_rewrite(ast, _TIDY)
    for step in (_join_outer_ends, _tell_ranges_apart, _give_turns_their_own_memory, _settle_types, _form_work_group):
        ast = step(KernelAnalysis(ast))
    return simplify(ast)


def _check_value(node: UOp) -> None:
    op = node.arg if node.op is Op.REDUCE else node.op
    operands = node.src if node.op in ARITHMETIC or node.op is Op.REDUCE else node.src[1:] if op is Op.STORE else ()
    if any(base_of(operand).op in (Op.PARAM, Op.SCRATCH) for operand in operands):
        raise TypeError("a whole tensor or placeholder is not a value: take an element, such as a[i]")
    if node.dtype.is_float and op in (*BITWISE, Op.IDIV, Op.MOD):
        raise TypeError(f"{op.name} takes integers, not {node.dtype}: cast first")
    if op is Op.BITCAST:
        old, new = node.src[0].dtype, node.dtype
        if old.itemsize != new.itemsize or {old, new} & {INDEX, dtypes.bool}:
            raise TypeError(f"a bitcast is between number types of one size, not {old} and {new}: cast first")
    is_count = node.op is Op.REDUCE and op is Op.ADD
    if node.dtype is dtypes.bool and (is_count or op in (Op.SUB, Op.NEG, Op.IDIV, Op.MOD, Op.SHL, Op.SHR)):
        raise TypeError(f"{op.name} takes numbers, not bools: cast first")


def _check_ranges(analysis: KernelAnalysis) -> None:
    for closer in analysis.closers:
        if any(axis.op is not Op.RANGE for axis in closer.src[1:]):
            raise TypeError(f"end and reduce take ranges, not {closer.src[1:]}")
        if len(set(closer.src[1:])) < len(closer.src[1:]):
            raise ValueError(f"two of the ranges {closer.src[1:]} are the same: give each a number of its own")
        if any(extent(axis).ranges.intersection(closer.src[at:]) for at, axis in enumerate(closer.src[1:], 1)):
            raise ValueError(f"of the ranges {closer.src[1:]}, one has to come before another that its extent uses")
    if left := sorted(axis.arg.number for axis in analysis.ast.ranges):
        raise ValueError(f"range {left[0]} of the kernel is never ended: pass it to end() or reduce()")
    for axis in analysis.axes:
        if axis.arg.number < 0:
            raise ValueError(f"a range's number is 0 or more, not {axis.arg.number}")
        if axis.arg.type in (AxisType.GROUP, AxisType.STAGE):
            raise ValueError(f"range {axis.arg.number} cannot be declared {axis.arg.type.name}: use the option")
        if axis.arg.type in (AxisType.LOCAL, *SIDE_BY_SIDE) and not static_extent(axis):
            raise ValueError(f"range {axis.arg.number} is {axis.arg.type.name}, so it needs a fixed extent above 0")


def _retyped(axis: UOp, kind: AxisType) -> UOp:
    return UOp.range(extent(axis), axis.arg.number, kind)


def _join_outer_ends(analysis: KernelAnalysis) -> UOp:
    """Afterwards one END has all the ranges around the whole kernel. No other ends its LOCAL ones, which go on."""
    body, ranges = analysis.ast.src[0], list[UOp]()
    while body.op is Op.END or (body.op is Op.GROUP and len(body.src) == 1):
        body, ranges = body.src[0], [*ranges, *body.src[1:]]

    def reopen(_: UOp, node: UOp) -> UOp:
        if node.op is not Op.END:
            return node
        return node.src[0].end(*(axis for axis in node.src[1:] if not (_is_local(axis) and axis in ranges)))

    return analysis.ast.with_src((rebuild(list(toposort([body])), reopen).end(*dict.fromkeys(ranges)),))


def _tell_ranges_apart(analysis: KernelAnalysis) -> UOp:
    """A range may be ended several times. Each of those loops gets a number of its own, and the last keeps its."""
    numbers = itertools.count(analysis.next_number)
    owners = {axis.arg.number: (closer, at) for closer in analysis.closers for at, axis in enumerate(closer.src) if at}

    def change(original: UOp, node: UOp) -> UOp:
        for at in range(1, len(node.src)) if node.op in CLOSERS else ():
            number, kind = (axis := node.src[at]).arg
            if node.op is Op.REDUCE:
                kind = AxisType.UNROLL if kind in SIDE_BY_SIDE else AxisType.REDUCE
            own = UOp.range(extent(axis), number if owners[number] == (original, at) else next(numbers), kind)
            node = reindex(node, {axis: own}, node.src[1:])
        return node

    return rebuild(analysis.nodes, change)


def _give_turns_their_own_memory(analysis: KernelAnalysis) -> UOp:
    """A placeholder that is used only within a parallel range is a new one in each turn of it."""
    instances = {}
    for scratch in analysis.scratches:
        accesses = [access for access in analysis.accesses if pointer(access) is scratch]
        kinds = (AxisType.GLOBAL,) if scratch.arg.is_local else (AxisType.GLOBAL, AxisType.LOCAL)
        stored_along = {axis for access in accesses if access.op is Op.STORE for axis in access.ranges}
        carried = {axis for access in accesses if access.op is Op.LOAD for axis in _marks(access)}
        ranges = [
            axis
            for closer in analysis.closers
            if toposort([closer]).keys() >= set(accesses)
            for axis in closer.src[1:]
            if axis.arg.type in kinds and axis in stored_along and (axis not in carried or _is_local(axis))
        ]
        instances[scratch] = scratch.with_src(tuple(ranges))
    return substitute(analysis.ast, instances)


def _is_local(axis: UOp) -> bool:
    return axis.arg.type is AxisType.LOCAL


def _marks(access: UOp) -> list[UOp]:
    """The ranges that its pointer is said to come after."""
    marks, node = list[UOp](), access.src[0]
    while node.op is Op.AFTER:
        marks += [axis for mark in node.src[1:] if mark.dtype is INDEX for axis in mark.ranges]
        node = node.src[0]
    return marks


def _is_serial(analysis: KernelAnalysis, axis: UOp) -> bool:
    for memory in analysis.written:
        accesses = [access for access in analysis.accesses if pointer(access) is memory and axis in access.ranges]
        stores = [access for access in accesses if access.op is Op.STORE]
        if not stores or axis in memory.ranges:
            continue
        if any(axis not in store.src[1].ranges for store in stores):
            return True
        if len(stores) < len(accesses) and not separates(axis, accesses):
            return True
    return axis.arg.type is AxisType.REDUCE


def _settle_types(analysis: KernelAnalysis) -> UOp:
    """Makes a LOOP of each range that cannot run as declared. Only serial ones stay among the marks of an AFTER."""
    top = analysis.ast.src[0]
    ended = [
        axis for closer in analysis.closers if closer.op is Op.END for axis in closer.src[1:] if not _is_local(axis)
    ]
    serial = {axis for axis in ended if _is_serial(analysis, axis)}
    results = [store for store in analysis.stores if pointer(store).op is Op.PARAM]
    retyped: dict[UOp, UOp] = {}

    def kind_of(axis: UOp) -> AxisType:
        if axis in serial or axis.arg.type is not AxisType.GLOBAL:
            return AxisType.UPCAST if axis.arg.type in SIDE_BY_SIDE and axis not in serial else AxisType.LOOP
        is_launched = not any(node.op in (Op.RANGE, Op.LOAD) for node in toposort([extent(axis)]))
        is_whole = top.op is Op.END and axis in top.src[1:] and all(axis in store.ranges for store in results)
        return AxisType.GLOBAL if is_launched and is_whole else AxisType.LOOP

    def change(original: UOp, node: UOp) -> UOp:
        if original in ended:
            return retyped.setdefault(original, _retyped(node, kind_of(original)))
        if node.op is Op.AFTER:
            marks = zip(original.src[1:], node.src[1:])
            return node.src[0].after(*(new for old, new in marks if old.dtype is not INDEX or old.ranges & serial))
        if node.op is Op.STORE and (carried := [axis for axis in ended if axis in serial & original.ranges]):
            return node.with_src((node.src[0].after(*(retyped[axis] for axis in carried)), *node.src[1:]))
        return node.with_src((node.src[0], *nested(node.src[1:]))) if node.op is Op.END else node

    return rebuild(analysis.nodes, change)


def _form_work_group(analysis: KernelAnalysis) -> UOp:
    """LOCAL ranges around the whole kernel are its work-items. Those around a part are dealt out to these."""
    top = analysis.ast.src[0]
    items = [axis for axis in work_items(analysis) if top.op is Op.END and axis in top.src[1:]]
    parts = {
        closer: local
        for closer in analysis.closers
        if closer is not top and (local := list(filter(_is_local, closer.src[1:])))
    }
    numbers = itertools.count(analysis.next_number)
    added = [] if items or not parts else [UOp.range(max(map(turns, parts.values())), next(numbers), AxisType.LOCAL)]

    def change(original: UOp, node: UOp) -> UOp:
        if original not in parts:
            return node
        axes = parts[original]
        if any(_is_local(axis) for axis in original.ranges):  # each work-item has this part to itself
            return reindex(node, {axis: _retyped(axis, AxisType.LOOP) for axis in axes}, node.src[1:])
        body = node.src[0].end(*(axis for axis in node.src[1:] if axis not in axes))
        return share_out(body, axes, items + added, next(numbers))

    ast = rebuild(analysis.nodes, change)
    ast = simplify(with_work_items(ast, added[0]) if added else ast)
    return rebuild(list(toposort([ast])), lambda _, n: leave_to_first(n, items + added) if n.op is Op.STORE else n)
