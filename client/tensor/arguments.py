"""Arguments that many operations take: shapes, sizes for each axis, and the options of a new tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict

from tgd.client.tensor.base import Devices, pick_device
from tgd.compiler.ir.ops import Home
from tgd.compiler.ir.uop import Shape
from tgd.compiler.sizes import tidy
from tgd.runtime.dtypes import DType, DTypeLike, as_dtype

Sizes: TypeAlias = int | Sequence[int]


class Options(TypedDict, total=False):
    dtype: DTypeLike | None
    device: Devices | None
    requires_grad: bool | None


def read_options(options: Options, default: DType) -> tuple[DType, Home]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    dtype = options.get("dtype")
    return default if dtype is None else as_dtype(dtype), pick_device(options.get("device"))


def unpack_args(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Lets `f(2, 3)` and `f((2, 3))` mean the same."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else args


def as_shape(args: tuple[Any, ...]) -> Shape:
    shape = tuple(map(tidy, unpack_args(args)))
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"shape {shape} has a negative size")
    return shape


def per_axis(value: Sizes, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{value} does not give one number for each of {rank} axes")
    return values
