"""The sizes in shapes: integers, or arithmetic on bounded variables, kept in a form in which equal ones are equal."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from tgd.compiler.ir.ops import INDEX, Bounded, Op
from tgd.compiler.ir.uop import Shape, Size, UOp, as_index, substitute, toposort
from tgd.compiler.simplify import simplify


def Variable(name: str, lo: int, hi: int) -> UOp:
    """An integer from `lo` to `hi`, inclusive, that can change between replays with no new capture or compile.

    `bind(n)` gives it a value. It can then index and slice tensors, and be added to and multiplied.
    """
    if not isinstance(name, str):
        raise TypeError(f"a variable's name is a str, not {name!r}")
    lo, hi = operator.index(lo), operator.index(hi)
    if not -(1 << 62) < lo <= hi < 1 << 62:
        raise ValueError(f"variable {name!r} cannot go from {lo} to {hi}")
    return UOp(Op.VARIABLE, INDEX, (), Bounded(name, lo, hi))


def tidy(size: Size) -> Size:
    return _simplest(size) if isinstance(size, UOp) else operator.index(size)


@functools.lru_cache(maxsize=4096)
def _simplest(size: UOp) -> Size:
    simplest = simplify(size)
    return int(simplest.arg) if simplest.op is Op.CONST else simplest


def upper(size: Size) -> int:
    return size.hi if isinstance(size, UOp) else size


def lower(size: Size) -> int:
    return size.lo if isinstance(size, UOp) else size


def product(sizes: Iterable[Size]) -> Size:
    fixed: int = 1
    varying = []
    for size in sizes:
        if isinstance(size, UOp):
            varying.append(size)
        else:
            fixed *= size
    return tidy(functools.reduce(operator.mul, varying) * fixed) if varying else fixed


def is_static(shape: Shape) -> bool:
    return UOp not in map(type, shape)


def capacity(shape: Shape) -> int:
    """How many elements a buffer for this shape holds."""
    return math.prod(map(upper, shape))


def strides(shape: Shape) -> tuple[int, ...]:
    return tuple(capacity(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Shape) -> Size:
    """How many elements of its buffer a tensor reaches into."""
    if is_static(shape) or any(lower(size) <= 0 for size in shape[1:]):
        return capacity(shape)
    if lower(shape[0]) <= 0:
        return tidy(shape[0] * capacity(shape[1:]))
    return tidy(sum(((size - 1) * step for size, step in zip(shape, strides(shape))), start=1))


def variables(sizes: Iterable[Size]) -> list[UOp]:
    return [node for node in toposort(size for size in sizes if isinstance(size, UOp)) if node.op is Op.VARIABLE]


def map_sizes(arg: Any, change: Callable[[UOp], Size]) -> Any:
    """A node's argument, or a shape, with each size in it that varies changed."""
    if isinstance(arg, UOp):
        return change(arg)
    if not isinstance(arg, tuple):
        return arg
    parts = [part if type(part) is int else map_sizes(part, change) for part in arg]
    return tuple.__new__(type(arg), parts)


def exact_quotient(whole: Size, part: Size) -> Size | None:
    """The size that gives `whole` when multiplied by `part`, if there is one that is easy to find."""
    if isinstance(part, UOp):
        # A quotient that is free of the divisor's variables shows at any value of them.
        tops = {variable: as_index(variable.hi) for variable in variables([part])}
        guess = exact_quotient(tidy(substitute(as_index(whole), tops)), tidy(substitute(part, tops)))
    else:
        guess = tidy(whole // part) if part else None
    return guess if guess is not None and product((guess, part)) == whole else None
