"""Writes a fused kernel out as IR: loads, arithmetic and reductions under one store, inside plain loops.

The result names no tensor. Buffers, scalars and constant offsets are numbered arguments, so that the layers of a
model, or the slices `x[i]` of a loop, come out as one and the same node and are compiled once.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tgd.compiler.affine import Linear
from tgd.compiler.constant_folding import ALGEBRA, identity
from tgd.compiler.ir.ops import IDENTITIES, INDEX, MOVEMENTS, AxisType, Bounded, Op, Param
from tgd.compiler.ir.uop import UOp, as_index, substitute
from tgd.compiler.kernel.custom import outputs_of
from tgd.compiler.rewrite import PatternMatcher, UPat, graph_rewrite
from tgd.compiler.schedule.fusion import Kernel, Step, Use
from tgd.compiler.schedule.indexing import Index, offset
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.pieces import home
from tgd.compiler.simplify import TRUE, simplify
from tgd.compiler.sizes import capacity
from tgd.runtime import dtypes
from tgd.runtime.buffer import Buffer
from tgd.runtime.devices import CUDA_C

_FILL_HOLES = PatternMatcher([(UPat(Op.HOLE, name="hole"), lambda ctx, hole: ctx[hole.arg])])


@dataclass
class Lowered:
    ast: UOp = field(init=False)
    buffers: list[Buffer] = field(default_factory=list)  # by the position of each PARAM
    scalars: list[UOp] = field(default_factory=list)  # the graph's SCALAR for each of the kernel's
    offsets: dict[str, int] = field(default_factory=dict)  # the values of the variables that stand for offsets
    outputs: Collection[int] = (0,)  # the positions of the buffers that are written
    updated: Collection[int] = ()  # and of those among them whose results depend on what they held


def lower(kernel: Kernel, buffer_of: Mapping[UOp, Buffer], simplified: dict[UOp, UOp]) -> Lowered:
    return _Lowering(kernel, buffer_of, simplified).result


def lower_call(call: UOp, buffer_of: Mapping[UOp, Buffer]) -> Lowered:
    """A custom kernel has its IR already."""
    outputs = sorted(outputs_of(call.arg))
    updated = [at for at in outputs if call.src[at].op is Op.OWN]
    lowered = Lowered([buffer_of[storage_of(source)] for source in call.src], outputs=outputs, updated=updated)
    lowered.ast = call.arg
    return lowered


class _Lowering:
    def __init__(self, kernel: Kernel, buffer_of: Mapping[UOp, Buffer], simplified: dict[UOp, UOp]) -> None:
        self.result = Lowered()
        self._buffer_of = buffer_of
        self._simplified = simplified
        # CUDA loads a vector whole only where it is known to be aligned, so there an offset counts whole vectors.
        self._units = (16, 4, 1) if home(kernel.output).info.target.format == CUDA_C else (1,)
        self._values: dict[Use, UOp] = {}
        self._holes: dict[object, UOp] = {}
        self._offsets: dict[tuple[UOp, int], UOp] = {}
        target = self._load(kernel.output, kernel.store_at, TRUE)
        for use in reversed(kernel.loads):
            self._values[use] = self._load(*use)
        for step in reversed(kernel.steps):
            self._values[step.use] = self._compute(step)
        value = self._values[kernel.sources[-1]]
        if kernel.output.op is Op.SCATTER:
            value = self._scatter(kernel, target, value)
        reads_output = any(buffer_of[use.node] is buffer_of[kernel.output] for use in kernel.loads)
        self.result.updated = (0,) if reads_output or kernel.output.op in (Op.UPDATE, Op.SCATTER) else ()
        axes = sorted(kernel.axes, key=lambda axis: axis in kernel.serial)
        ast = target.store(value).end(*axes).sink()
        if self._holes:
            ast = graph_rewrite(ast, _FILL_HOLES, self._holes)
        loops = {axis: UOp.range(axis.src[0], axis.arg.number, AxisType.LOOP) for axis in kernel.serial}
        self.result.ast = substitute(ast, loops) if loops else ast

    def _load(self, node: UOp, at: Index, condition: UOp) -> UOp:
        buffers, size = self.result.buffers, capacity(node.shape)
        if (buffer := self._buffer_of[node]) not in buffers:
            buffers.append(buffer)
        pointer = UOp(Op.PARAM, node.dtype, (), Param(buffers.index(buffer), size))
        index = simplify(offset(at, node.shape), self._simplified)
        is_safe = condition is TRUE or (index.lo >= 0 and index.hi < size)
        return pointer.load(self._from_offset(pointer, index, size)) if is_safe else pointer.load(index, condition)

    def _from_offset(self, source: UOp, index: UOp, size: int) -> UOp:
        """An index into `size` elements, with its constant part as an argument."""
        if not 0 < (start := Linear.of(index).constant) < size:
            return index
        if (source, start) not in self._offsets:
            unit = next(unit for unit in self._units if start % unit == 0)
            self.result.offsets[name := f"offset{len(self._offsets)}"] = start // unit
            self._offsets[source, start] = UOp(Op.VARIABLE, INDEX, (), Bounded(name, 0, size // unit)) * unit
        return simplify(index - start + self._offsets[source, start], self._simplified)

    def _compute(self, step: Step) -> UOp:
        node, sources = step.use.node, tuple([self._values[source] for source in step.sources])
        if node.src and not sources:
            return UOp.const(node.dtype, identity(node.arg.op, node.dtype) if node.op is Op.FOLD else 0)
        if node.op in MOVEMENTS:
            return sources[0] if step.extra[0] is TRUE else step.extra[0].where(sources[0], 0)
        if node.op in IDENTITIES or node.op is Op.FILL:
            return sources[0]
        match node.op:
            case Op.SCALAR:
                if node not in self.result.scalars:
                    self.result.scalars.append(node)
                return UOp(Op.SCALAR, node.dtype, (), self.result.scalars.index(node))
            case Op.SIZE:
                return as_index(node.arg).cast(node.dtype)
            case Op.IOTA:
                return self._from_offset(node, step.use.at[0], capacity(node.shape)).cast(node.dtype)
            case Op.FOLD:
                return sources[0].reduce(*step.extra, op=node.arg.op)
            case Op.GATHER:
                return self._fill(step.extra[0], sources[1], node.src[0].shape[node.arg]).where(sources[0], 0)
        value = node.with_src(sources)
        return value if (folded := ALGEBRA.rewrite(value)) is None else folded

    def _scatter(self, kernel: Kernel, target: UOp, new: UOp) -> UOp:
        axis, op = kernel.output.arg
        is_valid = self._fill(kernel.store_at[axis], self._values[kernel.sources[0]], kernel.output.shape[axis])
        pointer, index = target.src
        old = pointer.after(*kernel.serial).load(index)
        return is_valid.where(new if op is None else old.apply(op, new), old)

    def _fill(self, hole: UOp, position: UOp, size: UOp | int) -> UOp:
        """Makes a hole the position that was computed, kept within bounds. Returns whether it was within them."""
        position = position.cast(dtypes.int32 if position.dtype.itemsize < 4 else position.dtype)
        is_valid = (position >= 0) & (position < as_index(size).cast(position.dtype))
        # The clamp changes no value. It gives the index the bounds that the hole was promised to have.
        narrowed = is_valid.where(position, 0).cast(dtypes.int32 if hole.hi < 1 << 31 else dtypes.int64)
        self._holes[hole.arg] = narrowed.cast(INDEX).maximum(0).minimum(hole.hi)
        return is_valid
