"""PyTorch's rules for mixing types, and for the numbers that a type can hold."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from tgd.client.lazy.tracing import size_as
from tgd.client.lazy.values import scalar
from tgd.compiler.ir.ops import INDEX
from tgd.compiler.ir.uop import UOp
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, Number, promote

Operand: TypeAlias = Any  # a tensor, a number, a bound Variable, or an array or a list that can be made a tensor

CATEGORY = {"bool": 0, "uint": 1, "int": 1, "float": 2}


def result_type(a: UOp | Number, b: UOp | Number) -> DType:
    """A number, or a tensor with no axes, does not widen a tensor of its own category."""
    (weak, low), (strong, high) = sorted((_type_and_priority(a), _type_and_priority(b)), key=lambda pair: pair[1])
    return strong if low < high and CATEGORY[weak.kind] <= CATEGORY[strong.kind] else promote(weak, strong)


def _type_and_priority(operand: UOp | Number) -> tuple[DType, int]:
    if isinstance(operand, UOp):
        return (dtypes.int32, 0) if operand.dtype is INDEX else (operand.dtype, 2 if operand.shape else 1)
    if isinstance(operand, float | bool):
        return dtypes.float32 if isinstance(operand, float) else dtypes.bool, 0
    return dtypes.int32 if -(1 << 31) <= operand < 1 << 31 else dtypes.int64, 0


def check_fits(value: object, dtype: DType) -> None:
    """Arithmetic wraps, but a number that is only stored has to fit. As in PyTorch, -1 may stand for all bits set."""
    if dtype.is_integer and isinstance(value, int | float | np.number):
        number = value.item() if isinstance(value, np.number) else value
        if not (dtype.min or -dtype.max) - 1 < number < dtype.max + 1:  # a fraction is cut off
            raise ValueError(f"{number} does not fit {dtype}")


def as_node(operand: UOp | Number, dtype: DType, is_constant: bool = False) -> UOp:
    if isinstance(operand, UOp):
        return size_as(operand, dtype) if operand.dtype is INDEX else operand.cast(dtype)
    return UOp.const(dtype, operand) if is_constant else scalar(operand, dtype)
