"""Folds constants and identities in arithmetic on data.

No rule changes what a NaN or an infinity gives: `x * 0` and `x - x` fold for integers alone. Adding zero does fold,
which leaves a negative zero negative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tgd.compiler.ir.ops import ARITHMETIC, INDEX, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.rewrite import PatternMatcher, UPat, rule
from tgd.compiler.simplify import fold_known_choice
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, Number

_UFUNCS: dict[Any, np.ufunc] = {
    Op.NEG: np.negative, Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: np.divide,
    Op.IDIV: np.floor_divide, Op.MOD: np.mod, Op.MAX: np.maximum, Op.MIN: np.minimum,
    Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor, Op.SHL: np.left_shift, Op.SHR: np.right_shift,
    Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal, Op.NE: np.not_equal,
    "fabs": np.fabs, "sqrt": np.sqrt, "exp": np.exp, "exp2": np.exp2, "log": np.log, "log2": np.log2, "pow": np.power,
    "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc,
}  # fmt: skip
_COMMUTATIVE = frozenset({Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR})
_DATA = tuple(dtypes.BY_NAME.values())
_x, _y = UPat.var("x", _DATA), UPat.var("y")


def identity(op: Op, dtype: DType) -> Number:
    """What leaves the other operand as it is, from the right. A reduction starts from it."""
    if op is Op.MAX or op is Op.MIN:
        return dtype.min if op is Op.MAX else dtype.max
    return dtype.convert(-1) if op is Op.AND else 1 if op in (Op.MUL, Op.DIV, Op.IDIV) else 0


def evaluate(node: UOp, values: Sequence[Number]) -> Number | None:
    """What an arithmetic node gives for these values of its sources, or None if that is left to the device."""
    if node.op is Op.WHERE:
        return values[1] if values[0] else values[2]
    if node.op is Op.CAST:
        is_undefined = isinstance(values[0], float) and node.dtype.is_integer
        return (
            None if is_undefined and not node.dtype.min <= values[0] < node.dtype.max else node.dtype.convert(values[0])
        )
    if (ufunc := _UFUNCS.get(node.arg if node.op is Op.MATH else node.op)) is None:
        return None
    with np.errstate(all="ignore"):
        return node.dtype.convert(ufunc(*(np.array(value, node.src[0].dtype.dtype) for value in values)).item())


@rule(UPat(ARITHMETIC, _DATA, name="node"))
def fold_constants(node: UOp) -> UOp | None:
    if any(source.op is not Op.CONST for source in node.src) or (node.op is not Op.CAST and node.src[0].dtype is INDEX):
        return None
    value = evaluate(node, [source.arg for source in node.src])
    return None if value is None else node.like(value)


@rule(UPat(_COMMUTATIVE | {Op.SUB, Op.DIV, Op.IDIV, Op.SHL, Op.SHR}, src=(_x, _y), name="node"))
def fold_identity(node: UOp, x: UOp, y: UOp) -> UOp | None:
    for value, known in [(x, y), (y, x)][: 1 + (node.op in _COMMUTATIVE)]:
        if known.op is Op.CONST and known.arg == identity(node.op, node.dtype):
            return value
    return None


@rule(UPat((Op.MUL, Op.AND, Op.OR), src=(_x, _y), name="node"))
def fold_absorbed(node: UOp, x: UOp, y: UOp) -> UOp | None:
    absorbing = node.like(-1 if node.op is Op.OR else 0)
    return absorbing if not node.dtype.is_float and absorbing in (x, y) else None


@rule(UPat((Op.MAX, Op.MIN, Op.AND, Op.OR, Op.SUB, Op.XOR, Op.LT, Op.EQ, Op.NE), src=(_x, _x), name="node"))
def fold_twice_the_same(node: UOp, x: UOp) -> UOp | None:
    if node.op in (Op.MAX, Op.MIN, Op.AND, Op.OR):
        return x
    return node.like(node.op is Op.EQ) if node.op is Op.LT or not x.dtype.is_float else None


@rule(UPat(Op.MATH, src=(_x, UPat.cvar("power")), arg="pow"))
def fold_power(x: UOp, power: UOp) -> UOp | None:
    return x if power.arg == 1 else x.like(1) if power.arg == 0 else None


@rule(UPat(Op.NEG, src=(UPat(Op.NEG, src=(_x,)),)))
def fold_double_negation(x: UOp) -> UOp:
    return x


@rule(UPat(Op.XOR, src=(UPat(Op.XOR, src=(_x, _y)), _y)))
def fold_double_inversion(x: UOp, y: UOp) -> UOp:
    return x


@rule(UPat((Op.CAST, Op.BITCAST), src=(UPat((Op.CAST, Op.BITCAST), src=(_x,), name="there"),), name="back"))
def fold_round_trip(x: UOp, there: UOp, back: UOp) -> UOp | None:
    is_lossless = there.op is Op.BITCAST or (
        there.dtype.kind == x.dtype.kind and there.dtype.itemsize > x.dtype.itemsize
    )
    return x if back.dtype is x.dtype and back.op is there.op and is_lossless else None


ALGEBRA = PatternMatcher(
    [
        fold_constants,
        fold_identity,
        fold_absorbed,
        fold_twice_the_same,
        fold_power,
        fold_known_choice,
        fold_double_negation,
        fold_double_inversion,
        fold_round_trip,
    ]
)
