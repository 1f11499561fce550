"""UOp: the node of the IR.

Nodes are interned, so two that compute the same thing are one object, and comparing them is comparing pointers.
A node's value never changes. Its form changes in one way: like a thunk in a lazy language, a tensor whose value
has been computed is overwritten with the result (`settle`), which lets go of all that it was computed from.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from tgd.compiler.ir import derive
from tgd.compiler.ir.ops import CLOSERS, COMPARISONS, INDEX, VOID, Axis, AxisType, Home, KernelInfo, Lineage, Op, Shape
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, Number
from tgd.runtime.expr import Apply, Expr, Operator, Var, evaluate

Operand: TypeAlias = "UOp | Number"

_NO_RANGES: frozenset[UOp] = frozenset()
_OPERATORS: dict[Op, Operator] = {Op.ADD: "+", Op.MUL: "*", Op.IDIV: "//", Op.MOD: "%", Op.MIN: "min", Op.MAX: "max"}


class _Entry(weakref.ref["UOp"]):
    __slots__ = ("key",)
    key: object


_interned: dict[object, _Entry] = {}


def _forget(entry: _Entry, table: dict[object, _Entry] = _interned) -> None:
    if table.get(entry.key) is entry:
        table.pop(entry.key, None)


def _key(op: Op, dtype: DType, src: tuple[UOp, ...], arg: Any) -> object:
    # As floats, 0.0 would equal -0.0, and NaN would not equal itself.
    return op, dtype, src, arg.hex() if type(arg) is float else arg


def _binary(op: Op, is_reflected: bool = False) -> Callable[[UOp, Operand], UOp]:
    def apply(self: UOp, other: Operand) -> UOp:
        if not isinstance(other, UOp | float) and not hasattr(other, "__index__"):
            return NotImplemented  # type: ignore[no-any-return]
        return self.like(other).apply(op, self) if is_reflected else self.apply(op, other)

    return apply


class UOp:
    __slots__ = (
        "__weakref__", "_ranges", "arg", "device", "dtype", "hi", "lineage", "lo", "op", "origin", "shape", "src",
    )  # fmt: skip
    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to this class

    op: Op
    dtype: DType
    src: tuple[UOp, ...]
    arg: Any
    shape: Shape
    device: Home | None
    lineage: Lineage
    lo: int  # the bounds of an index; other nodes have none
    hi: int
    origin: str  # the user's line that first made a tensor of it. It is no part of what the node is
    _ranges: frozenset[UOp]

    def __new__(cls, op: Op, dtype: DType = VOID, src: tuple[UOp, ...] = (), arg: Any = None) -> UOp:
        key = _key(op, dtype, src, arg)
        if (entry := _interned.get(key)) and (node := entry()) is not None:
            return node
        node = object.__new__(cls)
        node.op, node.dtype, node.src, node.arg, node.origin = op, dtype, src, arg, ""
        node.shape, node.device = derive.shape(op, src, arg), derive.device(op, src, arg)
        node.lineage = derive.lineage(op, src, arg) if dtype.kind == "float" else Lineage.NONE
        if dtype is INDEX:
            node.lo, node.hi = derive.bounds(op, src, arg)
        ranges = _NO_RANGES
        if node.device is None:
            for source in src:
                ranges = ranges | source.ranges if ranges else source.ranges
            if op in CLOSERS:
                ranges = ranges.difference(src[1:])
        node._ranges = ranges
        entry = _interned[key] = _Entry(node, _forget)
        entry.key = key
        return node

    @property
    def ranges(self) -> frozenset[UOp]:
        """The ranges that the value varies with."""
        return self._ranges | {self} if self.op is Op.RANGE else self._ranges

    def settle(self, op: Op, src: tuple[UOp, ...], arg: Any, lineage: Lineage) -> None:
        """Overwrites a tensor with a cheaper form of the same value. It is then equal to no other node."""
        key = _key(self.op, self.dtype, self.src, self.arg)
        if (entry := _interned.get(key)) and entry() is self:
            del _interned[key]
        self.op, self.src, self.arg, self.lineage = op, src, arg, lineage

    def with_src(self, src: tuple[UOp, ...]) -> UOp:
        return self if src == self.src else UOp(self.op, self.dtype, src, self.arg)

    # Building.

    @staticmethod
    def const(dtype: DType, value: Number) -> UOp:
        return UOp(Op.CONST, dtype, (), operator.index(value) if dtype is INDEX else dtype.convert(value))  # type: ignore[arg-type]

    @staticmethod
    def range(extent: UOp | int, number: int, type: AxisType = AxisType.GLOBAL) -> UOp:
        """A loop variable from 0 up to `extent`."""
        return UOp(Op.RANGE, INDEX, (as_index(extent),), Axis(number, type))

    def like(self, value: Operand) -> UOp:
        """A number as a constant of this node's type."""
        return value if isinstance(value, UOp) else UOp.const(self.dtype, value)

    def apply(self, op: Op, other: Operand) -> UOp:
        right = self.like(other)
        if op is Op.SUB and self.dtype is INDEX:
            return self + -right
        return UOp(op, dtypes.bool if op in COMPARISONS else self.dtype, (self, right))

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, True)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _binary(Op.DIV, True)
    __floordiv__, __rfloordiv__ = _binary(Op.IDIV), _binary(Op.IDIV, True)
    __mod__, __rmod__ = _binary(Op.MOD), _binary(Op.MOD, True)
    __and__, __or__, __xor__ = _binary(Op.AND), _binary(Op.OR), _binary(Op.XOR)
    __lshift__, __rshift__ = _binary(Op.SHL), _binary(Op.SHR)
    __lt__, __gt__ = _binary(Op.LT), _binary(Op.LT, True)
    __le__, __ge__ = _binary(Op.LE), _binary(Op.LE, True)
    eq, ne, minimum, maximum = _binary(Op.EQ), _binary(Op.NE), _binary(Op.MIN), _binary(Op.MAX)

    def __neg__(self) -> UOp:
        return self * -1 if self.dtype is INDEX else UOp(Op.NEG, self.dtype, (self,))

    def where(self, then: UOp, otherwise: Operand) -> UOp:
        return UOp(Op.WHERE, then.dtype, (self, then, then.like(otherwise)))

    def cast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else UOp(Op.CAST, dtype, (self,))

    def bitcast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else UOp(Op.BITCAST, dtype, (self,))

    def load(self, index: UOp | int, condition: UOp | None = None) -> UOp:
        """An element of this pointer."""
        return UOp(Op.LOAD, self.dtype, (self, as_index(index), *([] if condition is None else [condition])), 1)

    def store(self, value: Operand) -> UOp:
        """Writes where this load reads."""
        return UOp(Op.STORE, VOID, (*self.src[:2], self.like(value)), self.arg)

    def reduce(self, op: Op, *ranges: UOp) -> UOp:
        return UOp(Op.REDUCE, self.dtype, (self, *ranges), op) if ranges else self

    def end(self, *ranges: UOp) -> UOp:
        return UOp(Op.END, VOID, (self, *ranges)) if ranges else self

    def group(self, *others: UOp) -> UOp:
        return UOp(Op.GROUP, VOID, (self, *others))

    def sink(self, info: KernelInfo | None = None) -> UOp:
        return UOp(Op.SINK, VOID, (self,), info or KernelInfo())

    # Sizes.

    def bind(self, value: int) -> UOp:
        """This variable with a value: usable as an index or a size, and changeable between replays."""
        if self.op is not Op.VARIABLE:
            raise TypeError("only a Variable can be bound")
        if not self.lo <= (value := operator.index(value)) <= self.hi:
            raise ValueError(f"variable {self.arg.name!r} goes from {self.lo} to {self.hi}, so it cannot be {value}")
        return UOp(Op.VARIABLE, INDEX, (), self.arg._replace(value=value))

    def to_expr(self) -> Expr:
        if self.op is Op.CONST:
            return int(self.arg)
        if self.op is Op.VARIABLE:
            return Var(self.arg.name, (self.lo, self.hi))
        return Apply(_OPERATORS[self.op], self.src[0].to_expr(), self.src[1].to_expr())

    def __int__(self) -> int:
        """The value of a size whose variables are all bound."""
        bound = (node.arg for node in toposort([self]) if node.op is Op.VARIABLE)
        named = substitute(
            self, {UOp(Op.VARIABLE, INDEX, (), v): as_index(v.value) for v in bound if v.value is not None}
        )
        return evaluate(named.to_expr(), {})

    def __bool__(self) -> bool:
        raise TypeError(f"{self!r} is not known while the graph is built, so it has no truth value")

    def __repr__(self) -> str:
        if self.op is Op.CONST:
            return repr(self.arg)
        if self.op is Op.VARIABLE:
            return str(self.arg.name if self.arg.value is None else f"{self.arg.name}={self.arg.value}")
        if self.op is Op.RANGE:
            return f"r{self.arg.number}"
        if self.dtype is INDEX and self.op in _OPERATORS:
            sign = _OPERATORS[self.op]
            return f"{sign}{self.src}" if sign.isalpha() else f"({self.src[0]!r} {sign} {self.src[1]!r})"
        return f"<UOp {self.op.name} {self.dtype}{list(self.shape) or ''}>"


def as_index(size: UOp | int) -> UOp:
    return size if isinstance(size, UOp) else UOp.const(INDEX, size)


def toposort(roots: Iterable[UOp], descend: Callable[[UOp], bool] | None = None) -> dict[UOp, None]:
    """Every node under `roots`, each after its sources. The sources of a node that fails `descend` are left out."""
    order: dict[UOp, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if node in order:
            continue
        if is_ready or not node.src or (descend and not descend(node)):
            order[node] = None
        else:
            stack.append((node, True))
            stack.extend([(source, False) for source in reversed(node.src)])
    return order


def substitute(root: UOp, replacements: Mapping[UOp, UOp]) -> UOp:
    """Replaces all at once: what is put in is not looked into."""
    done = dict(replacements)
    for node in toposort([root], lambda node: node not in replacements):
        if node not in done:
            done[node] = node.with_src(tuple([done[source] for source in node.src]))
    return done[root]
