"""What a node of the IR is. `UOp` adds the ways to build one.

Nodes are immutable and interned, so two that compute the same thing are one object, and comparing them is comparing
pointers.
"""

from __future__ import annotations

from typing import Any, NoReturn, Self

from tgd.compiler.ir import derive
from tgd.compiler.ir.interning import InternTable, key_of
from tgd.compiler.ir.ops import CLOSERS, INDEX, VOID, Home, Lineage, Op
from tgd.runtime.dtypes import DType

_NO_RANGES: frozenset[Any] = frozenset()
_interned = InternTable()


class Fields:
    """A node while it is being made, and can still be written to."""

    __slots__ = ("__weakref__", "_ranges", "arg", "device", "dtype", "hi", "lineage", "lo", "op", "shape", "src")

    op: Op
    dtype: DType
    src: tuple[Self, ...]
    arg: Any
    shape: tuple[int | Self, ...]
    device: Home | None
    lineage: Lineage
    lo: int  # the bounds of an index; other nodes have none
    hi: int
    _ranges: frozenset[Self]

    def _fill(self, op: Op, dtype: DType, src: tuple[Self, ...], arg: Any) -> None:
        self.op, self.dtype, self.src, self.arg = op, dtype, src, arg
        self.shape, self.device = derive.shape(op, src, arg), derive.device(op, src, arg)
        self.lineage = derive.lineage(op, src, arg) if dtype.kind == "float" else Lineage.NONE
        if dtype is INDEX:
            self.lo, self.hi = derive.bounds(op, src, arg)
        ranges: frozenset[Self] = _NO_RANGES
        if self.device is None:
            for source in src:
                ranges = ranges | source.ranges if ranges else source.ranges
            if op in CLOSERS:
                ranges = ranges.difference(src[1:])
        self._ranges = ranges

    @property
    def ranges(self) -> frozenset[Self]:
        """The ranges that the value varies with."""
        return self._ranges | {self} if self.op is Op.RANGE else self._ranges


class Node(Fields):
    __slots__ = ()

    def __new__(cls, op: Op, dtype: DType = VOID, src: tuple[Self, ...] = (), arg: Any = None) -> Self:
        if (entry := _interned.get(key := key_of(op, dtype, src, arg))) and (node := entry()) is not None:
            return node  # type: ignore[no-any-return]
        fields: Any = Fields()
        fields._fill(op, dtype, src, arg)
        fields.__class__ = (
            cls  # which freezes it, at a fraction of the cost of going round `__setattr__` for each field
        )
        return _interned.add(key, fields)  # type: ignore[no-any-return]

    def _refuse_change(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a UOp cannot be changed: make a new one with another {name}")

    __setattr__ = __delattr__ = _refuse_change

    def with_src(self, src: tuple[Self, ...]) -> Self:
        """A node like this one, with other sources."""
        return self if src == self.src else type(self)(self.op, self.dtype, src, self.arg)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        if self.dtype is not INDEX:
            raise TypeError(f"{self!r} cannot be pickled, but a Tensor or a Variable can")
        return self._index, (self.op.name, self.src, self.arg)

    @classmethod
    def _index(cls, op: str, src: tuple[Self, ...], arg: Any) -> Self:
        return cls(Op[op], INDEX, src, arg)
