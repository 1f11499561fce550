"""What a node of the IR is. `UOp` adds the ways to build one.

Nodes are interned, so two that compute the same thing are one object, and comparing them is comparing pointers.
A node's value never changes. Its form changes in one way: like a thunk in a lazy language, a tensor whose value
has been computed is overwritten with the result (`settle`), which lets go of all that it was computed from.
"""

from __future__ import annotations

import weakref
from typing import Any, Self

from tgd.compiler.ir import derive
from tgd.compiler.ir.ops import CLOSERS, INDEX, VOID, Home, Lineage, Op
from tgd.runtime.dtypes import DType

_NO_RANGES: frozenset[Any] = frozenset()


class _Entry(weakref.ref[Any]):
    __slots__ = ("key",)
    key: object


_interned: dict[object, _Entry] = {}


def _forget(entry: _Entry, table: dict[object, _Entry] = _interned) -> None:
    try:
        if table[entry.key] is entry:  # with no call between the two, at which another thread could take a turn
            del table[entry.key]
    except KeyError:
        pass


def _key(op: Op, dtype: DType, src: tuple[Node, ...], arg: Any) -> object:
    # As floats, 0.0 would equal -0.0, and NaN would not equal itself.
    return op, dtype, src, arg.hex() if type(arg) is float else arg


class Node:
    __slots__ = (
        "__weakref__", "_key", "_ranges", "arg", "device", "dtype", "hi", "lineage", "lo", "op", "origin", "shape",
        "src",
    )  # fmt: skip

    op: Op
    dtype: DType
    src: tuple[Self, ...]
    arg: Any
    shape: tuple[int | Self, ...]
    device: Home | None
    lineage: Lineage
    lo: int  # the bounds of an index; other nodes have none
    hi: int
    origin: str  # the user's line that first made a tensor of it. It is no part of what the node is
    _ranges: frozenset[Self]
    _key: object  # also once it is settled, so that every node holds its `src` and its `arg` equally often

    def __new__(cls, op: Op, dtype: DType = VOID, src: tuple[Self, ...] = (), arg: Any = None) -> Self:
        key = _key(op, dtype, src, arg)
        if (entry := _interned.get(key)) and (node := entry()) is not None:
            return node  # type: ignore[no-any-return]
        node = object.__new__(cls)
        node.op, node.dtype, node.src, node.arg, node.origin = op, dtype, src, arg, ""
        node.shape, node.device = derive.shape(op, src, arg), derive.device(op, src, arg)
        node.lineage = derive.lineage(op, src, arg) if dtype.kind == "float" else Lineage.NONE
        if dtype is INDEX:
            node.lo, node.hi = derive.bounds(op, src, arg)
        ranges: frozenset[Self] = _NO_RANGES
        if node.device is None:
            for source in src:
                ranges = ranges | source.ranges if ranges else source.ranges
            if op in CLOSERS:
                ranges = ranges.difference(src[1:])
        node._ranges = ranges
        entry = _Entry(node, _forget)
        node._key = entry.key = key
        while (first := _interned.setdefault(key, entry)) is not entry:
            if (twin := first()) is not None:  # another thread has made it meanwhile
                return twin  # type: ignore[no-any-return]
            _forget(first)
        return node

    @property
    def ranges(self) -> frozenset[Self]:
        """The ranges that the value varies with."""
        return self._ranges | {self} if self.op is Op.RANGE else self._ranges

    def settle(self, op: Op, src: tuple[Self, ...], arg: Any, lineage: Lineage) -> None:
        """Overwrites a tensor with a cheaper form of the same value. It is then equal to no other node."""
        if (entry := _interned.get(old := self._key)) and entry() is self:
            del _interned[old]
        self.op, self.src, self.arg, self.lineage, self._key = op, src, arg, lineage, _key(op, self.dtype, src, arg)

    def with_src(self, src: tuple[Self, ...]) -> Self:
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
