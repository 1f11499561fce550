"""Dot products of small integers, which most processors have an instruction for.

Each source of a DOT is an int32 that holds four bytes. They come in pairs, and the result is the sum of the products
of each pair's bytes. The bytes are signed, and the second of a pair is never -128.
"""

from __future__ import annotations

import functools
import operator

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.rewrite import PatternMatcher, UPat, rule


@rule(UPat(Op.ADD, src=(UPat(Op.DOT, name="first"), UPat(Op.DOT, name="second"))))
def join_dots(first: UOp, second: UOp) -> UOp | None:
    """An instruction adds to a running sum, or can keep small sums narrow."""
    return first.with_src(first.src + second.src) if first.arg == second.arg else None


@rule(UPat(Op.DOT, name="dot"))
def multiply_each_byte(dot: UOp) -> UOp:
    pairs = zip(dot.src[::2], dot.src[1::2])
    products = ((a << shift >> 24) * (b << shift >> 24) for a, b in pairs for shift in (0, 8, 16, 24))
    return functools.reduce(operator.add, products)


PLAIN = PatternMatcher([multiply_each_byte])
