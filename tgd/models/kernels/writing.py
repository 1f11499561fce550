"""What these kernels are written with, and where they are used."""

from __future__ import annotations

import itertools
import math

from tgd.client.cluster import Device
from tgd.client.lazy.values import devices_of
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import VOID, AxisType, KernelInfo, Op, Opt
from tgd.compiler.ir.uop import Size, UOp, as_index, base_of
from tgd.compiler.schedule.indexing import offset
from tgd.runtime import dtypes
from tgd.runtime.devices import CUDA_C, NATIVE_C, Target
from tgd.runtime.dtypes import DType

_WIDEST = 16  # lanes. The C compiler splits a vector that is wider than the CPU's


def kernel_target(*tensors: Tensor) -> Target | None:
    """That of the tensors' device, if these kernels suit it. They run on one CPU or CUDA card, and not in training."""
    device = tensors[0].device
    return device.info.target if isinstance(device, Device) and suits_kernels(*tensors) else None


def suits_kernels(*tensors: Tensor) -> bool:
    """Whether these kernels suit each part of these tensors, which may be sharded."""
    is_suited = all(device.info.target.format in (NATIVE_C, CUDA_C) for device in devices_of(tensors[0]._node))
    return is_suited and not any(tensor.requires_grad for tensor in tensors)


class Ranges:
    """Numbers one kernel's ranges."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def grid(self, *extents: Size) -> list[UOp]:
        return [UOp.range(extent, next(self._numbers), AxisType.GLOBAL) for extent in extents]

    def items(self, *extents: int) -> list[UOp]:
        """Those of a work-group. Neighbours differ in the first."""
        return [UOp.range(extent, next(self._numbers), AxisType.LOCAL) for extent in extents]

    def loop(self, extent: Size) -> UOp:
        return UOp.range(extent, next(self._numbers), AxisType.LOOP)

    def unrolled(self, extent: int) -> UOp:
        return UOp.range(extent, next(self._numbers), AxisType.UPCAST)

    def vectors(self, extent: int, lanes: int = _WIDEST) -> tuple[UOp, tuple[UOp, UOp]]:
        """An index that goes through so many elements with no loop, a vector at a time, and the ranges to end."""
        width = math.gcd(extent, lanes)
        vector, lane = self.unrolled(extent // width), self.unrolled(width)
        return vector * width + lane, (vector, lane)


def at(pointer: UOp, *indices: Size) -> UOp:
    """An element that is known to be there, so that no kernel checks it."""
    return pointer.load(offset(tuple(map(as_index, indices)), pointer.shape))


def within(number: UOp, most: int) -> UOp:
    """As an index whose bounds the compiler knows."""
    return as_index(number).maximum(0).minimum(most)


def prefetching(pointer: UOp, element: UOp) -> UOp:
    """The pointer, with a hint that another element will be needed."""
    return pointer.after(UOp(Op.PREFETCH, VOID, element.src))


def private(*shape: int, dtype: DType = dtypes.float32) -> UOp:
    return UOp.placeholder(shape, dtype, "private")


def retyped(pointer: UOp, dtype: DType) -> UOp:
    """A tensor's memory as elements of another size, with its last axis grown or shrunk. Use only one of the two."""
    param, (*outer, last) = base_of(pointer).arg, pointer.shape
    size, last = (count * pointer.dtype.itemsize // dtype.itemsize for count in (param.size, last))
    return UOp(Op.RESHAPE, dtype, (UOp(Op.PARAM, dtype, (), param._replace(size=size)),), (*outer, last))


def as_written(effect: UOp, name: str, *opts: Opt) -> UOp:
    return effect.sink(KernelInfo(name, opts))
