"""A kernel's ranges and memory accesses, as the options and the heuristics look at them."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

from tgd.compiler.affine import Linear, stride
from tgd.compiler.ir.ops import CLOSERS, INDEX, AxisType, Op
from tgd.compiler.ir.uop import UOp, base_of, toposort
from tgd.compiler.simplify import TRUE, simplify

SIDE_BY_SIDE = (AxisType.UPCAST, AxisType.UNROLL)
WIDTHS = (16, 8, 4, 2)  # of vectors
SCRATCH_ALIGNMENT = 64


class KernelAnalysis:
    def __init__(self, ast: UOp) -> None:
        self.ast = ast
        self.nodes = list(toposort([ast]))
        self.loads = [node for node in self.nodes if node.op is Op.LOAD]
        self.stores = [node for node in self.nodes if node.op is Op.STORE]
        self.accesses = self.loads + self.stores
        self.closers = [node for node in self.nodes if node.op in CLOSERS]

    @cached_property
    def axes(self) -> list[UOp]:
        """Those over the output, outermost first, and then those of the reductions."""
        ends = [closer for closer in reversed(self.closers) if closer.op is Op.END]
        return list(dict.fromkeys(axis for closer in ends + self.reductions for axis in closer.src[1:]))

    @property
    def reductions(self) -> list[UOp]:
        return [closer for closer in self.closers if closer.op is Op.REDUCE]

    def of_type(self, *types: AxisType) -> list[UOp]:
        return [axis for axis in self.axes if axis.arg.type in types]

    def axis(self, number: int) -> UOp | None:
        return next((axis for axis in self.axes if axis.arg.number == number), None)

    @property
    def next_number(self) -> int:
        return max((int(axis.arg.number) for axis in self.axes), default=-1) + 1

    @cached_property
    def scratches(self) -> list[UOp]:
        return [node for node in self.nodes if node.op is Op.SCRATCH]

    @property
    def next_scratch(self) -> int:
        return max((int(scratch.arg.number) for scratch in self.scratches), default=-1) + 1

    @cached_property
    def written(self) -> set[UOp]:
        return {pointer(store) for store in self.stores}

    @property
    def is_in_place(self) -> bool:
        """Whether it reads memory that it writes, so that running an element twice would be wrong."""
        return any(pointer(load) in self.written for load in self.loads)

    @property
    def streams(self) -> list[UOp]:
        """The loads in reductions that never come back to an element: each misses every cache."""
        outputs = set(self.of_type(AxisType.GLOBAL))
        in_loops = (load for load in self.loads if any(axis.arg.type is AxisType.REDUCE for axis in load.ranges))
        return [load for load in in_loops if load.src[1].ranges >= outputs and pointer(load) not in self.written]

    def carries(self, axis: UOp) -> bool:
        """Whether a turn of this range may depend on the one before it."""
        marks = (mark for node in self.nodes if node.op is Op.AFTER for mark in node.src[1:])
        return any(mark.dtype is INDEX and axis in mark.ranges for mark in marks)


def pointer(access: UOp) -> UOp:
    return base_of(access.src[0])


def size_in_bytes(memory: UOp) -> int:
    size = int(memory.arg.size) * memory.dtype.itemsize
    return size + -size % SCRATCH_ALIGNMENT if memory.op is Op.SCRATCH else size


def condition(access: UOp) -> UOp:
    """Without which a load is zero, or a store is skipped."""
    return access.src[-1] if len(access.src) > (2 if access.op is Op.LOAD else 3) else TRUE


def guarded(access: UOp, wanted: UOp) -> UOp:
    """The access, with one more condition."""
    old = condition(access)
    return access.with_src((*access.src, wanted) if old is TRUE else (*access.src[:-1], old & wanted))


def step_along(access: UOp, axis: UOp) -> int | None:
    """How far an access moves with each turn of a range. None if that varies, or if the range masks it."""
    return None if axis in condition(access).ranges else stride(access.src[1], axis)


def is_aligned(access: UOp) -> bool:
    """Whether a vector starts at a multiple of its own size."""
    form = Linear.of(access.src[1])
    return not any(factor % access.arg for factor in (form.constant, *form.terms.values()))


def separates(axis: UOp, accesses: Collection[UOp]) -> bool:
    """Whether different turns of the range surely touch different elements, through any of these accesses."""
    indices = {access.src[1] + simplify(UOp.range(access.arg, -1, AxisType.UPCAST)) for access in accesses}
    forms = [Linear.of(index).terms for index in indices]
    if len(steps := {form.get(axis, 0) for form in forms}) > 1 or not (step := steps.pop()):
        return False
    if len(forms) == 1:
        # Each factor is beyond the reach of the smaller ones, as with the digits of a number.
        digits = sorted((abs(factor), atom.hi - atom.lo) for atom, factor in forms[0].items() if atom.ranges)
        if all(factor > sum(f * span for f, span in digits[:at]) for at, (factor, _) in enumerate(digits)):
            return True
    return step > 0 and all(simplify(index // step % (axis.hi + 1)) is axis for index in indices)


def extent(axis: UOp) -> UOp:
    return axis.src[0]


def static_extent(axis: UOp) -> int | None:
    return int(axis.src[0].arg) if axis.src[0].op is Op.CONST else None
