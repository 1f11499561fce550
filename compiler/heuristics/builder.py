"""A kernel that is being given options, and the questions that all heuristics ask about it."""

from __future__ import annotations

from tgd.compiler.ir.ops import AxisType, Opt, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import (
    WIDTHS,
    KernelAnalysis,
    extent,
    pointer,
    size_in_bytes,
    static_extent,
    step_along,
)
from tgd.compiler.kernel.options import apply_opt
from tgd.runtime.devices import NATIVE_C, DeviceInfo
from tgd.runtime.errors import KernelOptError


class OptsBuilder:
    def __init__(self, ast: UOp, info: DeviceInfo) -> None:
        self.info = info
        self.analysis = KernelAnalysis(ast)
        self.opts: list[Opt] = []

    def size(self, number: int) -> int:
        """What is left of an axis, at most."""
        return extent(axis).hi if (axis := self.analysis.axis(number)) is not None else 1

    def apply(self, op: OptOps, number: int, amount: int) -> bool:
        """Whether the option applies."""
        try:
            self.analysis = KernelAnalysis(apply_opt(self.analysis.ast, Opt(op, number, amount), self.info))
        except KernelOptError:
            return False
        self.opts.append(Opt(op, number, amount))
        return True

    def widen(self, number: int, most: int, as_lanes: bool = False) -> int:
        """Upcasts or unrolls an axis by the best amount up to `most`, and returns that amount."""
        if (axis := self.analysis.axis(number)) is None or self.analysis.carries(axis):
            return 1
        is_grid, size = axis.arg.type is AxisType.GLOBAL, static_extent(axis)
        for amount in [n for n in WIDTHS if n <= most] if as_lanes else range(most, 1, -1):
            if size is not None and size % amount == 0:
                fits = True
            elif not is_grid:
                fits = amount <= extent(axis).hi
            elif self.analysis.is_in_place:
                fits = False
            elif size is None:
                fits = amount <= (extent(axis).lo if as_lanes else extent(axis).hi)
            else:
                fits = size > amount and -size % amount <= size * (0.6 if as_lanes else 0.15)  # work done twice
            if fits and self.apply(
                OptOps.UNROLL if axis.arg.type >= AxisType.REDUCE else OptOps.UPCAST, number, amount
            ):
                return amount
        return 1


def is_narrow(info: DeviceInfo) -> bool:
    """Whether it is a CPU without AVX-512, whose registers hold less, and which has no masked loads."""
    return info.kind == "cpu" and info.target.lanes < 16


def is_native(info: DeviceInfo) -> bool:
    """Whether it is the CPU back end, whose kernels can transpose in registers, and are built by a known compiler."""
    return info.target.format == NATIVE_C


def contiguity(accesses: list[UOp], axis: UOp) -> int:
    """How many of the accesses would become vector accesses along this axis, less those that would be gathers."""
    steps = [step_along(access, axis) for access in accesses]
    return sum(1 if step == 1 else 0 if step == 0 else -1 for step in steps)


def inner_loads(analysis: KernelAnalysis) -> list[UOp]:
    """Those in the loops of reductions."""
    reduced = analysis.of_type(AxisType.REDUCE)
    return [load for load in analysis.loads if not load.ranges.isdisjoint(reduced)]


def shared_bytes(loads: list[UOp], axis: UOp) -> int:
    """The size of the operands that are the same all along an axis."""
    return sum(size_in_bytes(pointer(load)) for load in loads if axis not in load.ranges)
