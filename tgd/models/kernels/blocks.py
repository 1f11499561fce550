"""How a kernel reads the blocks of any weight format, and multiplies 32 of their weights by rounded activations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tgd.compiler.ir.ops import Bytes, Op
from tgd.compiler.ir.uop import UOp
from tgd.models.formats import BLOCK, Bits, Format, Integers
from tgd.models.kernels.writing import Ranges
from tgd.runtime import dtypes

Reader: TypeAlias = Callable[[UOp | int], UOp]  # loads one of a block's numbers, by its place

WORDS = BLOCK // 4  # of codes, in a run
_HALF = WORDS // 2
_EACH_BYTE = 0x01010101
_SPREAD = 0x00204081  # a product with it has bit n of a nibble as the lowest bit of byte n
_UNSIGNED = ((16, Bytes.NIBBLES), (32, Bytes.FIVE_BITS), (64, Bytes.SIX_BITS))


def scale_of(stored: UOp) -> UOp:
    if stored.dtype.is_float:
        return stored.cast(dtypes.float32)
    power = stored.cast(dtypes.int32)  # the two least are subnormal
    return (power < 2).where(1 << 21 << power, power - 1 << 23).bitcast(dtypes.float32)


class Run(NamedTuple):
    """32 weights of a row, in one or two parts. A weight is its code times its part's step, plus the part's offset."""

    kind: Bytes
    word: Reader  # of eight, each with four codes
    steps: list[UOp]
    offsets: list[UOp]  # there may be none

    @staticmethod
    def of(format: Format, number: UOp, scales: Reader, words: Reader) -> Run:
        """One of a block's."""
        (codes, kind, zero), steps, offsets = _for_dots(format.codes), [], []
        count = format.factors.count * BLOCK // format.block if format.factors else 1
        for part in (number * count + each for each in range(count)):
            step = scale_of(scales(0)) * _number(format.factors, words, part) if format.factors else scale_of(scales(0))
            steps.append(step)
            if format.minimums:
                offsets.append(-scale_of(scales(1)) * _number(format.minimums, words, part))
            elif format.scale_count == 2:
                offsets.append(scale_of(scales(1)))
            elif zero:
                offsets.append(step * -zero)
        return Run(kind, lambda word: _four_codes(codes, words, number * BLOCK + 4 * word), steps, offsets)

    def times(self, new: Ranges, x_words: Reader, x_factors: Reader) -> UOp:
        """The activations are as `rounded` gives them with `has_sums`. An offset multiplies the sum of its part's."""
        terms, count = list[UOp](), len(self.steps)
        for part, step in enumerate(self.steps):
            word = new.unrolled(_HALF)
            places = [half * _HALF + word for half in (range(2) if count == 1 else [part])]
            pairs = tuple(read(place) for place in places for read in (self.word, x_words))
            terms.append(UOp(Op.DOT, dtypes.int32, pairs, self.kind).reduce(word).cast(dtypes.float32) * step)
        terms += [x_factors(count + part) * offset for part, offset in enumerate(self.offsets)]
        return functools.reduce(operator.add, terms) * x_factors(0)


def _for_dots(codes: Integers) -> tuple[Integers, Bytes, int]:
    """Small unsigned bytes are the fastest to multiply, so a table of small numbers is raised to start at 0."""
    least, span = (min(codes.table), max(codes.table) - min(codes.table)) if codes.table else (0, 2**codes.width - 1)
    kind = next((kind for limit, kind in _UNSIGNED if span < limit), Bytes.SIGNED)
    if kind is Bytes.SIGNED:
        return codes, kind, codes.zero
    return Integers(codes.planes, table=tuple(entry - least for entry in codes.table)), kind, codes.zero - least


def _four_codes(codes: Integers, words: Reader, first: UOp) -> UOp:
    """As the bytes of a word."""
    planes, below = [], 0
    for bits in codes.planes:
        word, shift = _place(bits, words, first)
        mask = (1 << bits.width) - 1
        if bits.strides[-1] == 1:
            word = (word >> shift & 15) * (_SPREAD << below)
        elif bits.width < 8:
            word = word >> shift << below
        planes.append(word & mask * _EACH_BYTE << below if bits.width < 8 else word)
        below += bits.width
    word = functools.reduce(operator.or_, planes)
    return UOp(Op.LOOKUP, dtypes.int32, (word,), codes.table) if codes.table else word


def _number(integers: Integers, words: Reader, index: UOp) -> UOp:
    """As a float."""
    planes, below = [], 0
    for bits in integers.planes:
        word, shift = _place(bits, words, index)
        if integers.is_signed:
            planes.append(word << 32 - bits.width - shift >> 32 - bits.width)
        else:
            planes.append((word >> shift & (1 << bits.width) - 1) << below)
        below += bits.width
    return (functools.reduce(operator.or_, planes) - integers.zero).cast(dtypes.float32)


def _place(bits: Bits, words: Reader, index: UOp) -> tuple[UOp, UOp]:
    """The word that holds a number, and how many bits lie below it there."""
    place = index.like(bits.start)
    for size, stride in zip(reversed(bits.shape), reversed(bits.strides)):
        place, index = place + index % size * stride, index // size
    return words(place // 32), (place % 32).cast(dtypes.int32)
