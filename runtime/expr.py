"""Sizes that vary between replays, as data: small integer expressions that an engine evaluates and checks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from msgspec import Struct

MAX_DEPTH = 64

Operator: TypeAlias = Literal["+", "*", "//", "%", "min", "max"]
Values: TypeAlias = Mapping[str, int | float]


class Var(Struct, frozen=True, array_like=True, tag="var"):
    """A value given at each replay. One without bounds may be any number, and serves only as a kernel's argument."""

    name: str
    bounds: tuple[int, int] | None = None

    def lookup(self, values: Values) -> int | float:
        if (value := values.get(self.name)) is None:
            raise ValueError(f"variable {self.name!r} has no value")
        if self.bounds and not (isinstance(value, int) and self.bounds[0] <= value <= self.bounds[1]):
            lo, hi = self.bounds
            raise ValueError(f"variable {self.name!r} is {value}, not an integer from {lo} to {hi}")
        return value


class Apply(Struct, frozen=True, array_like=True, tag="apply"):
    operator: Operator
    left: Expr
    right: Expr


Expr: TypeAlias = int | Var | Apply


@runtime_checkable
class Symbolic(Protocol):
    """What can stand for a size in a schedule: a `tgd.Variable`, or arithmetic on some."""

    def to_expr(self) -> Expr: ...


_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


def as_expr(size: Expr | Symbolic) -> Expr:
    if not isinstance(size, int | Var | Apply) and isinstance(size, Symbolic):  # a check by protocol is slow
        size = size.to_expr()
    expr = size if isinstance(size, Var | Apply) else operator.index(size)
    if not is_within(expr, MAX_DEPTH):
        raise ValueError(f"a size may nest only {MAX_DEPTH} deep")
    if any(number.bit_length() > 62 for number in _constants(expr)):
        raise ValueError(f"{size} is too large for a size")
    return expr


def _constants(expr: Expr) -> list[int]:
    if isinstance(expr, Apply):
        return _constants(expr.left) + _constants(expr.right)
    return [expr] if isinstance(expr, int) else []


def is_within(expr: Expr, depth: int) -> bool:
    """Whether it nests no deeper than that."""
    return not isinstance(expr, Apply) or (
        depth > 0 and is_within(expr.left, depth - 1) and is_within(expr.right, depth - 1)
    )


def evaluate(expr: Expr, values: Values) -> int:
    """The value of `expr`. Raises ValueError unless every step of it is an integer of 64 bits."""
    if isinstance(expr, int):
        return expr
    if isinstance(expr, Var):
        value = expr.lookup(values)
        if not isinstance(value, int):
            raise ValueError(f"variable {expr.name!r} is {value}, but a size must be an integer")
        return value
    try:
        result = _OPERATORS[expr.operator](evaluate(expr.left, values), evaluate(expr.right, values))
    except ZeroDivisionError:
        raise ValueError("a size divides by zero") from None
    if result.bit_length() > 63:
        raise ValueError("a size overflows 64 bits")
    return result


def length(expr: Expr, values: Values, limit: int) -> int:
    """The value of a copy's length, which has to fit its buffers."""
    size = evaluate(expr, values)
    if not 0 <= size <= limit:
        raise ValueError(f"a copy of {size} bytes does not fit its buffer of {limit}")
    return size


def variables(expr: Expr) -> Iterator[Var]:
    if isinstance(expr, Var):
        yield expr
    elif isinstance(expr, Apply):
        yield from variables(expr.left)
        yield from variables(expr.right)
