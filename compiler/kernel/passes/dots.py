"""Dot products of small integers, and look-ups in small tables, which most processors have instructions for.

Each source of a DOT is an int32 that holds four bytes. They come in pairs, and the result is the sum of the products
of each pair's bytes. The bytes are signed, and the second of a pair is never -128.
"""

from __future__ import annotations

import functools
import operator

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.rewrite import PatternMatcher, UPat, rule
from tgd.runtime import dtypes

_EACH_BYTE = 0x01010101


@rule(UPat(Op.ADD, src=(UPat(Op.DOT, name="first"), UPat(Op.DOT, name="second"))))
def join_dots(first: UOp, second: UOp) -> UOp | None:
    """An instruction adds to a running sum, or can keep small sums narrow."""
    return first.with_src(first.src + second.src) if first.arg == second.arg else None


@rule(UPat(Op.DOT, name="dot"))
def multiply_each_byte(dot: UOp) -> UOp:
    pairs = zip(dot.src[::2], dot.src[1::2])
    products = ((a << shift >> 24) * (b << shift >> 24) for a, b in pairs for shift in (0, 8, 16, 24))
    return functools.reduce(operator.add, products)


@rule(UPat(Op.LOOKUP, name="lookup"))
def choose_by_each_bit(lookup: UOp) -> UOp:
    """Each bit of a byte halves the entries that are left for it."""
    word = lookup.src[0].bitcast(dtypes.uint32)
    entries = [word.like(entry % 256 * _EACH_BYTE) for entry in lookup.arg]
    for bit in range(4):
        mask = (word >> bit & _EACH_BYTE) * 255
        entries = [low ^ (low ^ high) & mask for low, high in zip(entries[::2], entries[1::2])]
    return entries[0].bitcast(dtypes.int32)


PLAIN = PatternMatcher([multiply_each_byte, choose_by_each_bit])
