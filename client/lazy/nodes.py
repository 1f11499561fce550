"""The nodes of the graph that tensors build, and the record of who holds each.

A LazyNode is a thunk: its value never changes, but its form gives way to its buffer once it has been computed. The IR's
nodes are immutable, so the two are kept apart. The compiler is given a graph's structure, and a program that reads
`Tensor.uop` is given a copy in IR nodes.

Whether a buffer may be overwritten depends on `holders` alone. A Python reference is no hold: code that keeps a node
for longer than the tensor that it came from keeps a `Hold`, or calls `make_read_only`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from tgd.compiler.ir.interning import InternTable, key_of
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.runtime.dtypes import DType

_FOR_EVER = 0  # no object has this id
_pending = InternTable()  # so that equal expressions are computed once


# Each holder has the only reference to one such object, so the two are freed together. A weak reference to the holder
# itself would end too soon: the cycle collector clears those before it runs `__del__` methods and generators' `finally`
# blocks, which can still use the holder. An array can be referred to weakly, and the collector leaves it alone.
new_lifetime: Callable[[], object] = partial(np.empty, 0)


class Holder(Protocol):
    _lifetime: object


class LazyNode(UOp):
    """It has a device. Those of its sources that have none, the scalars, are plain UOps."""

    __slots__ = ("_lifetime", "holders", "joined", "origin")
    __setattr__, __delattr__ = object.__setattr__, object.__delattr__  # type: ignore[assignment]

    _lifetime: object
    # Tensors, Holds, and nodes that have this one as a source. By id, weak references to each and to its lifetime.
    holders: dict[int, tuple[Callable[[], object], object]]
    joined: tuple[int, int] | None  # if `cat` made it: along which axis, and of how many parts
    origin: str  # the user's line that first made a tensor of it

    def __new__(cls, op: Op, dtype: DType, src: tuple[UOp, ...] = (), arg: Any = None) -> Self:
        for source in src:
            if type(source) is not cls and source.device is not None:
                src = tuple([each if each.device is None else as_lazy(each) for each in src])
                break
        if (entry := _pending.get(key := key_of(op, dtype, src, arg))) and (found := entry()) is not None:
            return found  # type: ignore[no-any-return]
        node: Any = object.__new__(cls)
        node._fill(op, dtype, src, arg)
        node._lifetime, node.holders, node.joined, node.origin = new_lifetime(), {}, None, ""
        for source in src:
            if type(source) is cls:
                source.hold(node)
        return _pending.add(key, node)  # type: ignore[no-any-return]

    def hold(self, holder: Holder) -> None:
        """Until `release`, or the holder's end."""
        # The callback is not Python code, in which a Ctrl-C would be lost.
        holders, key = self.holders, id(holder)
        holders[key] = weakref.ref(holder), weakref.ref(holder._lifetime, partial(holders.pop, key))

    def release(self, holder: Holder) -> None:
        self.holders.pop(id(holder), None)

    def make_read_only(self) -> Self:
        """Every update of it then gets a new buffer."""
        self.holders[_FOR_EVER] = type(None), None
        return self

    def replace_form(self, op: Op, src: tuple[Any, ...], arg: Any, lineage: Lineage) -> None:
        """Gives it a cheaper form of the same value, and lets go of the old sources. It then equals no other node."""
        _pending.discard(key_of(self.op, self.dtype, self.src, self.arg), self)
        old = self.src
        for source in src:
            if type(source) is LazyNode:
                source.hold(self)
        self.op, self.src, self.arg, self.lineage = op, src, arg, lineage
        for source in old:
            if type(source) is LazyNode and source not in src:
                source.release(self)


class Hold:
    """Keeps a node's value from being overwritten, for as long as this object lives."""

    __slots__ = ("__weakref__", "_lifetime", "node")

    def __init__(self, node: LazyNode) -> None:
        self.node, self._lifetime = node, new_lifetime()
        node.hold(self)


class _Original(Hold):
    """In a copy of a graph, it leads back to a node that is told apart by who it is: a buffer, or a mark."""

    __slots__ = ("arg", "lineage", "src")

    def __init__(self, node: LazyNode, arg: object, src: tuple[UOp, ...]) -> None:
        super().__init__(node)
        self.arg, self.src, self.lineage = arg, src, node.lineage

    def __hash__(self) -> int:
        return id(self.node)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Original) and other.node is self.node and other.arg is self.arg

    def __repr__(self) -> str:
        return repr(self.arg)


def as_ir(roots: Sequence[UOp]) -> list[UOp]:
    """A copy of the graphs in immutable nodes. Each part of it holds the buffers that it reads."""
    done: dict[UOp, UOp] = {}
    stack = list(roots)
    while stack:
        if not isinstance(node := stack[-1], LazyNode) or node in done:
            done.setdefault(stack.pop(), node)
            continue
        op, src, arg = node.op, node.src, node.arg  # at one moment, as another thread may be computing it
        if missing := [source for source in src if source not in done]:
            stack += missing
            continue
        copies = tuple([done[source] for source in src])
        if op is Op.BUFFER:
            arg = arg._replace(storage=_Original(node, arg.storage, copies))
        elif op is Op.MARK:
            arg = _Original(node, arg, copies)
        done[node] = UOp(op, node.dtype, copies, arg)
    return [done[root] for root in roots]


def as_lazy(root: UOp) -> LazyNode:
    """The lazy node for a tensor's expression, which may be built on lazy nodes, or on what `as_ir` has given."""
    if type(root) is LazyNode:
        return root
    done: dict[UOp, Any] = {}
    for node in toposort([root], lambda node: _known(node) is None):
        if (known := _known(node)) is None:
            arg = node.arg.arg if isinstance(node.arg, _Original) else node.arg  # a mark that has a new source
            known = LazyNode(node.op, node.dtype, tuple([done[source] for source in node.src]), arg)
        done[node] = known
    lazy: LazyNode = done[root]
    return lazy


def _known(node: UOp) -> UOp | None:
    """What stands for a node in a lazy graph, if that does not have to be built."""
    if type(node) is LazyNode or node.device is None:
        return node
    original = node.arg.storage if node.op is Op.BUFFER else node.arg
    return original.node if isinstance(original, _Original) and original.src == node.src else None
