"""The element types of buffers and tensors, and how they mix."""

from __future__ import annotations

import builtins
import importlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

Number: TypeAlias = builtins.bool | int | float


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. `tgd.dtypes` has one for each that tgd supports, such as `dtypes.float32`.

    It compares equal to its NumPy type and to its name. `itemsize` is the bytes of one element.
    """

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    itemsize: int

    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> builtins.bool:
        if other is None or isinstance(other, DType):
            return self is other
        try:
            return self is as_dtype(other)
        except TypeError:
            return False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type. It has this name so that NumPy accepts a DType wherever it takes a dtype."""
        if self.name == "bfloat16":
            # This teaches NumPy the name. It takes a second, which only those who handle such arrays should pay.
            importlib.import_module("ml_dtypes")
        return np.dtype(self.name)

    @property
    def is_float(self) -> builtins.bool:
        """Whether this is a floating-point type."""
        return self.kind == "float"

    @property
    def is_integer(self) -> builtins.bool:
        """Whether this is a signed or an unsigned integer type. bool is neither."""
        return self.kind in ("int", "uint")

    @property
    def is_half(self) -> builtins.bool:
        """Whether this is a 16-bit float: stored as such, and computed as float32."""
        return self.kind == "float" and self.itemsize == 2

    @property
    def min(self) -> Number:
        """The smallest value, which for a float is minus infinity."""
        if self.kind == "float":
            return -math.inf
        return -(1 << (8 * self.itemsize - 1)) if self.kind == "int" else self.convert(0)

    @property
    def max(self) -> Number:
        """The largest value, which for a float is infinity."""
        if self.kind == "float":
            return math.inf
        return True if self.kind == "bool" else (1 << (8 * self.itemsize - (self.kind == "int"))) - 1

    def convert(self, value: Number) -> Number:
        """The Python number that this type holds for `value`: floats round, and integers wrap."""
        if self.kind == "bool":
            return builtins.bool(value)
        if self.kind == "float":
            if self.itemsize == 8 or value in (0, 1):
                return float(value)
            with np.errstate(over="ignore"):
                return float(self.dtype.type(float(value)))
        span = 1 << (8 * self.itemsize)
        low = -(span >> 1) if self.kind == "int" else 0
        return (int(value) - low) % span + low


DTypeLike: TypeAlias = DType | npt.DTypeLike

bool = DType("bool", "bool", 1)
int8 = DType("int8", "int", 1)
int16 = DType("int16", "int", 2)
int32 = DType("int32", "int", 4)
int64 = DType("int64", "int", 8)
uint8 = DType("uint8", "uint", 1)
uint16 = DType("uint16", "uint", 2)
uint32 = DType("uint32", "uint", 4)
uint64 = DType("uint64", "uint", 8)
float16 = DType("float16", "float", 2)
bfloat16 = DType("bfloat16", "float", 2)
float32 = DType("float32", "float", 4)
float64 = DType("float64", "float", 8)

SIGNED = {1: int8, 2: int16, 4: int32, 8: int64}
UNSIGNED = {1: uint8, 2: uint16, 4: uint32, 8: uint64}
BY_NAME = {t.name: t for t in (bool, *SIGNED.values(), *UNSIGNED.values(), float16, bfloat16, float32, float64)}
_KNOWN: dict[Any, DType] = {builtins.bool: bool, int: int32, float: float32, **BY_NAME}


def as_dtype(like: DTypeLike) -> DType:
    """The DType for a DType, a name, a NumPy type, or one of Python's `bool`, `int` and `float`."""
    if isinstance(like, DType):
        return like
    try:
        if like not in _KNOWN:
            _KNOWN[like] = BY_NAME[np.dtype(like).name]
        return _KNOWN[like]
    except (KeyError, TypeError, ValueError):
        raise TypeError(f"tgd has no element type {like!r}; it has {', '.join(BY_NAME)}") from None


def promote(a: DType, b: DType) -> DType:
    """The type of an operation on both: as in PyTorch, any float beats any integer, and any integer beats bool."""
    if a is b or b is bool:
        return a
    if a is bool:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_half and b.is_half:
        return float32
    if a.kind == b.kind:
        return a if a.itemsize > b.itemsize else b
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    return SIGNED[min(8, max(signed.itemsize, 2 * unsigned.itemsize))]
