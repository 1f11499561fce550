"""A kernel's ranges and memory accesses, as the options and the heuristics look at them."""

from __future__ import annotations

from functools import cached_property

from tgd.compiler.ir.ops import CLOSERS, AxisType, Op
from tgd.compiler.ir.uop import UOp, toposort


class Survey:
    def __init__(self, ast: UOp) -> None:
        self.nodes = list(toposort([ast]))
        self.loads = [node for node in self.nodes if node.op is Op.LOAD]
        self.stores = [node for node in self.nodes if node.op is Op.STORE]
        self.accesses = self.loads + self.stores
        self.closers = [node for node in self.nodes if node.op in CLOSERS]

    @cached_property
    def axes(self) -> list[UOp]:
        """Those over the output, outermost first, and then those of the reductions."""
        ends = [closer for closer in reversed(self.closers) if closer.op is Op.END]
        reductions = [closer for closer in self.closers if closer.op is Op.REDUCE]
        return list(dict.fromkeys(axis for closer in ends + reductions for axis in closer.src[1:]))

    def of_type(self, *types: AxisType) -> list[UOp]:
        return [axis for axis in self.axes if axis.arg.type in types]

    @property
    def next_number(self) -> int:
        return max((int(axis.arg.number) for axis in self.axes), default=-1) + 1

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
        return [load for load in in_loops if load.src[1].ranges >= outputs]

    def carries(self, axis: UOp) -> bool:
        """Whether a turn of this range may depend on the one before it."""
        return any(node.op is Op.AFTER and axis in node.src for node in self.nodes)


def pointer(access: UOp) -> UOp:
    node = access.src[0]
    while node.op is Op.AFTER:
        node = node.src[0]
    return node


def extent(axis: UOp) -> UOp:
    return axis.src[0]


def static_extent(axis: UOp) -> int | None:
    return int(axis.src[0].arg) if axis.src[0].op is Op.CONST else None
