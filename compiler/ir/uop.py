"""UOp: the node of the IR, with the operators and methods that build graphs, kernels and sizes from it."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

from tgd.compiler.ir.equality import equality
from tgd.compiler.ir.node import Node
from tgd.compiler.ir.ops import BITWISE, COMPARISONS, EFFECTS, INDEX, VOID, Axis, AxisType, KernelInfo, Op, Scratch
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, DTypeLike, Number, as_dtype
from tgd.runtime.expr import Apply, Expr, Operator, Var, evaluate

Size: TypeAlias = "int | UOp"
Shape: TypeAlias = "tuple[Size, ...]"
Operand: TypeAlias = "UOp | Number"

_placeholders = itertools.count()
_OPERATORS: dict[Op, Operator] = {Op.ADD: "+", Op.MUL: "*", Op.IDIV: "//", Op.MOD: "%", Op.MIN: "min", Op.MAX: "max"}


def _binary(op: Op, is_reflected: bool = False) -> Callable[[UOp, Operand], UOp]:
    def apply(self: UOp, other: Operand) -> UOp:
        if not isinstance(other, UOp):
            if not isinstance(other, int | numbers.Real):
                return NotImplemented  # type: ignore[no-any-return]
            if self.dtype is dtypes.bool and op not in BITWISE:
                self = self.cast(dtypes.int32)
            if op not in BITWISE and (self.dtype is not INDEX or self.ranges):
                self = _with_room_for(self, other)
        return self.like(other).apply(op, self) if is_reflected else self.apply(op, other)

    apply.__doc__ = f"The operation `Op.{op.name}` on this value and another."
    return apply


def _with_room_for(x: UOp, number: Operand) -> UOp:
    """Widened, if a constant of its type would drop the number's fraction or wrap it."""
    if isinstance(number, UOp) or x.dtype.is_float:
        return x
    if not isinstance(number, int | numbers.Integral):
        return x.cast(dtypes.float32)
    if x.dtype is INDEX or x.dtype.itemsize == 8 or x.dtype.min <= number <= x.dtype.max:
        return x
    return x.cast(dtypes.int64)


def _function(name: str) -> Callable[[UOp], UOp]:
    def apply(self: UOp) -> UOp:
        x = self if self.dtype.is_float else self.cast(dtypes.float32)
        return UOp(Op.MATH, x.dtype, (x,), name)

    apply.__doc__ = f"The function `{name}` of this value. An integer is cast to float32 first."
    return apply


def _in_common_type(a: UOp, b: UOp) -> tuple[UOp, UOp]:
    """An index counts as a 32-bit integer, unless its bounds are wider."""
    kinds = (n.dtype if n.dtype is not INDEX else dtypes.int64 if is_wide(n) else dtypes.int32 for n in (a, b))
    dtype = dtypes.promote(*kinds)
    return a.cast(dtype), b.cast(dtype)


class UOp(Node):
    """An immutable node of the IR, with an `op`, a `dtype`, its sources `src`, and an argument `arg`.

    Its operators and methods build new nodes. docs/custom-kernels.md shows how to write a kernel with them.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to this class
    __iter__ = None

    # Values.

    @staticmethod
    def const(dtype: DType, value: Number) -> UOp:
        """A constant of the given type."""
        return UOp(Op.CONST, dtype, (), operator.index(value) if dtype is INDEX else dtype.convert(value))  # type: ignore[arg-type]

    @staticmethod
    def range(extent: UOp | int, number: int, axis_type: AxisType = AxisType.GLOBAL) -> UOp:
        """A loop variable from 0 up to `extent`. The number tells it from a kernel's others."""
        return UOp(Op.RANGE, INDEX, (as_index(extent),), Axis(operator.index(number), AxisType(axis_type)))

    def like(self, value: Operand) -> UOp:
        """A number as a constant of this node's type."""
        return value if isinstance(value, UOp) else UOp.const(self.dtype, value)

    def apply(self, op: Op, other: Operand) -> UOp:
        """The binary operation `op` on this value and another, in their common type."""
        left, right = self, self.like(other)
        if left.dtype is not right.dtype:
            left, right = _in_common_type(left, right)
        if left.dtype is INDEX:
            if op is Op.SUB:
                return left + -right
            if (op in BITWISE or (op in (Op.IDIV, Op.MOD) and right.lo < 0)) and (left.ranges or right.ranges):
                left, right = left.cast(dtypes.int64), right.cast(dtypes.int64)  # an index has no bounds for these
        if op is Op.DIV and not left.dtype.is_float and (left.ranges or right.ranges or left.dtype is not INDEX):
            left, right = left.cast(dtypes.float32), right.cast(dtypes.float32)
        kind = type(right if left.device is None else left)  # a tensor's nodes are of a subclass
        return kind(op, dtypes.bool if op in COMPARISONS else left.dtype, (left, right))

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, True)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _binary(Op.DIV, True)
    __floordiv__, __rfloordiv__ = _binary(Op.IDIV), _binary(Op.IDIV, True)
    __mod__, __rmod__ = _binary(Op.MOD), _binary(Op.MOD, True)
    __and__, __or__, __xor__ = _binary(Op.AND), _binary(Op.OR), _binary(Op.XOR)
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rlshift__ = _binary(Op.SHL), _binary(Op.SHL, True)
    __rshift__, __rrshift__ = _binary(Op.SHR), _binary(Op.SHR, True)
    __lt__, __gt__ = _binary(Op.LT), _binary(Op.LT, True)
    __le__, __ge__ = _binary(Op.LE), _binary(Op.LE, True)
    eq, ne, minimum, maximum = _binary(Op.EQ), _binary(Op.NE), _binary(Op.MIN), _binary(Op.MAX)
    __eq__, __ne__, __hash__ = equality(eq), equality(ne), object.__hash__
    exp, exp2, log, log2 = _function("exp"), _function("exp2"), _function("log"), _function("log2")
    sqrt, sin, cos, tanh = _function("sqrt"), _function("sin"), _function("cos"), _function("tanh")
    erf, sigmoid = _function("erf"), _function("sigmoid")

    def floor(self) -> UOp:
        """Rounds down to a whole number, in the same type."""
        return UOp(Op.MATH, self.dtype, (self,), "floor") if self.dtype.is_float else self

    def __neg__(self) -> UOp:
        return self * -1 if self.dtype is INDEX else UOp(Op.NEG, self.dtype, (self,))

    def __invert__(self) -> UOp:
        return self ^ (True if self.dtype is dtypes.bool else -1)

    def abs(self) -> UOp:
        """The absolute value."""
        if self.dtype.kind in ("uint", "bool"):
            return self
        return UOp(Op.MATH, self.dtype, (self,), "fabs") if self.dtype.is_float else self.maximum(-self)

    __abs__ = abs

    def where(self, then: Operand, otherwise: Operand) -> UOp:
        """`then` if this value is true, and else `otherwise`."""
        if not isinstance(then, UOp):
            model = otherwise if isinstance(otherwise, UOp) else UOp.const(dtypes.int32, 0)
            then = _with_room_for(_with_room_for(model, then), otherwise).like(then)
        then = _with_room_for(then, otherwise)
        if (otherwise := then.like(otherwise)).dtype is not then.dtype:
            then, otherwise = _in_common_type(then, otherwise)
        return UOp(Op.WHERE, then.dtype, (self.cast(dtypes.bool), then, otherwise))

    def cast(self, dtype: DTypeLike) -> UOp:
        """This value converted to another type."""
        if dtype is self.dtype or (kind := as_dtype(dtype)) is self.dtype:
            return self
        return type(self)(Op.CAST, kind, (self,))

    def bitcast(self, dtype: DTypeLike) -> UOp:
        """This value's bits, read as another type of the same size."""
        return self if (kind := as_dtype(dtype)) is self.dtype else UOp(Op.BITCAST, kind, (self,))

    # Memory and loops. A pointer with a shape is a RESHAPE of one without.

    @staticmethod
    def placeholder(shape: Sequence[int], dtype: DTypeLike, memory: Literal["local", "private"] = "local") -> UOp:
        """Memory of a kernel's own: shared by the work-items of a group, or private to each."""
        sizes = tuple(map(operator.index, shape))
        if memory not in ("local", "private") or min(sizes, default=1) < 1:
            raise ValueError(f'a placeholder has sizes above 0, in "local" or "private" memory: not {sizes} {memory!r}')
        scratch = UOp(
            Op.SCRATCH, as_dtype(dtype), (), Scratch(next(_placeholders), math.prod(sizes), memory == "local")
        )
        return UOp(Op.RESHAPE, scratch.dtype, (scratch,), sizes)

    def numel(self) -> Size:
        """The number of elements in this pointer's shape."""
        return functools.reduce(operator.mul, self.shape) if self.shape else 1

    def reshape(self, *shape: Size) -> UOp:
        """The same memory, in another shape."""
        view = UOp(Op.RESHAPE, self.dtype, (self,), shape[0] if shape and isinstance(shape[0], tuple) else shape)
        if view.shape != self.shape and (view.numel() != self.numel() or isinstance(self.numel(), UOp)):
            raise ValueError(f"cannot view shape {self.shape} as {view.shape}: the sizes differ, or vary")
        return view

    def flatten(self) -> UOp:
        """The same memory, with one axis."""
        return self.reshape(self.numel())

    def __getitem__(self, key: UOp | int | tuple[UOp | int, ...]) -> UOp:
        """An element of this pointer. Out of range, it reads as zero and a store to it is skipped."""
        if base_of(self).op not in (Op.PARAM, Op.SCRATCH):
            raise TypeError(f"{self!r} is not one of a kernel's tensors or placeholders, so it cannot be indexed")
        if len(indices := key if isinstance(key, tuple) else (key,)) != len(self.shape):
            raise IndexError(f"shape {self.shape} takes {len(self.shape)} indices, not {len(indices)}: see flatten()")
        offset, conditions = as_index(0), []
        for index, size in zip(map(as_index, indices), map(as_index, self.shape)):
            if index.op is Op.CONST and not 0 <= index.arg < size.hi:
                raise IndexError(f"index {index} is out of range for shape {self.shape}")
            if not (index.op is Op.RANGE and index.src[0] is size):
                conditions += [index >= 0, index < size]
                index = index.minimum(size.hi - 1).maximum(0)
            offset = offset * size.hi + index
        return self.load(offset, functools.reduce(operator.and_, conditions) if conditions else None)

    def load(self, index: UOp | int, condition: UOp | None = None) -> UOp:
        """The element at a flat index, whose range is not checked. It is zero unless `condition` holds."""
        return UOp(Op.LOAD, self.dtype, (self, as_index(index), *([] if condition is None else [condition])), 1)

    def store(self, value: Operand, where: UOp | None = None) -> UOp:
        """Writes where this load reads, unless `where` is false."""
        if self.op is not Op.LOAD:
            raise TypeError(f"only an element, such as out[i], can be stored to, and this is {self!r}")
        pointer, index = self.src[:2]
        conditions: list[UOp] = list(self.src[2:])
        if where is not None:
            if not isinstance(where, UOp):
                raise TypeError(f"where is a value of the kernel, not {where!r}: compare sizes with eq and ne")
            conditions = [functools.reduce(operator.and_, conditions, where.cast(dtypes.bool))]
        return UOp(Op.STORE, VOID, (pointer, index, self.like(value).cast(self.dtype), *conditions), self.arg)

    def set(self, value: Operand, end: UOp | Sequence[UOp] = (), where: UOp | None = None) -> UOp:
        """Stores, ends those ranges, and gives the pointer as it is after that."""
        effect = self.store(value, where).end(*([end] if isinstance(end, UOp) else end))
        return UOp(Op.RESHAPE, self.dtype, (base_of(self.src[0]),), self.src[0].shape).after(effect)

    def after(self, *earlier: UOp) -> UOp:
        """This pointer, to be used after those stores or values, and anew in each turn of those ranges."""
        return UOp(Op.AFTER, self.dtype, (self, *_nodes(earlier)))

    def reduce(self, *ranges: UOp, op: Op = Op.ADD) -> UOp:
        """Combines this value over all iterations of the ranges, by default as a sum."""
        if op not in (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR):
            raise ValueError(f"a reduction combines by Op.ADD, MUL, MAX, MIN, AND or OR, not by {op!r}")
        value = self.cast(dtypes.int64) if self.dtype is INDEX else self
        return UOp(Op.REDUCE, value.dtype, (value, *_nodes(ranges)), op) if ranges else self

    def end(self, *ranges: UOp) -> UOp:
        """Puts this store inside the loops of the ranges, the outermost first."""
        return UOp(Op.END, VOID, (_as_effect(self), *_nodes(ranges))) if ranges else _as_effect(self)

    def group(self, *others: UOp) -> UOp:
        """Stores that happen together: all of their values are computed first."""
        return UOp(Op.GROUP, VOID, tuple(map(_as_effect, _nodes((self, *others)))))

    def sink(self, arg: KernelInfo | None = None) -> UOp:
        """Finishes a kernel that consists of this store or loop."""
        if not isinstance(info := KernelInfo() if arg is None else arg, KernelInfo):
            raise TypeError(f"sink takes a KernelInfo, not {arg!r}: join several stores with UOp.group first")
        opts = None if info.opts is None else tuple(info.opts)
        return UOp(Op.SINK, VOID, (_as_effect(self),), info._replace(opts=opts))

    # Sizes.

    def bind(self, value: int) -> UOp:
        """This variable with a value: usable as an index or a size, and changeable between replays."""
        if self.op is not Op.VARIABLE:
            raise TypeError("only a Variable can be bound")
        if not self.lo <= (value := operator.index(value)) <= self.hi:
            raise ValueError(f"variable {self.arg.name!r} goes from {self.lo} to {self.hi}, so it cannot be {value}")
        return UOp(Op.VARIABLE, INDEX, (), self.arg._replace(value=value))

    def to_expr(self) -> Expr:
        """This size as an expression that a daemon can evaluate."""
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
        advice = "for `if`, `and`, `or`, `not`, `in`, `min` and `max`, write where, &, |, ~, minimum and maximum"
        raise TypeError(f"{self!r} is not known while the graph is built, so it has no truth value: {advice}")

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
    if not isinstance(size, UOp):
        return UOp.const(INDEX, size)
    if not size.dtype.is_integer:
        raise TypeError(f"an index is an integer, not {size!r}")
    return size.cast(INDEX)


def is_wide(index: UOp) -> bool:
    """Whether an index may not fit 32 bits."""
    return max(~index.lo, index.hi) >= 1 << 31


def base_of(pointer: UOp) -> UOp:
    while pointer.op is Op.AFTER or pointer.op is Op.RESHAPE:
        pointer = pointer.src[0]
    return pointer


def _nodes(arguments: tuple[UOp, ...]) -> tuple[UOp, ...]:
    for argument in arguments:
        if not isinstance(argument, UOp):
            raise TypeError(f"ranges and stores are passed one by one, and {argument!r} is neither")
    return arguments


def _as_effect(node: UOp) -> UOp:
    """A pointer stands for the stores that it comes after."""
    if node.op in EFFECTS:
        return node
    effects, pointer = [], node
    while pointer.op is Op.AFTER or pointer.op is Op.RESHAPE:
        effects += [_as_effect(other) for other in pointer.src[1:] if other.op in EFFECTS or other.op is Op.AFTER]
        pointer = pointer.src[0]
    if not effects:
        raise TypeError(f"a store is needed here, not {node!r}")
    return effects[0].group(*effects[1:]) if effects[1:] else effects[0]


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
