"""ggml's weight formats, as data. Each row of a matrix is cut into blocks, which are stored one after another.

A block has one or two scales, and then small integers: a code for each weight, and in some formats a factor and a
minimum for each part of the block. A weight is `scale * factor * code + second scale * minimum`.

The scales and the rest, which is called `codes`, are kept as two arrays, so that a kernel loads each as its type.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

Array: TypeAlias = npt.NDArray[Any]

BLOCK = 32  # activations that are rounded together. Every format's block is a multiple of it


@dataclass(frozen=True)
class Bits:
    """A strided array of numbers of `width` bits. Places count bits from the start of a block's `codes`."""

    width: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Integers:
    """Each is put together from its planes, lowest bits first. It stands for itself less `zero`, or a table's entry."""

    planes: tuple[Bits, ...]
    zero: int = 0
    is_signed: bool = False
    table: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(self.planes[0].shape)

    @property
    def width(self) -> int:
        return sum(plane.width for plane in self.planes)


@dataclass(frozen=True)
class Format:
    name: str
    size: int  # of a block, in bytes
    scale_bytes: range
    code_bytes: range  # whole words of four
    codes: Integers
    factors: Integers | None = None
    minimums: Integers | None = None  # these are subtracted. Without them, a second scale is added as it is
    scale_type: DType = dtypes.float16  # or uint8, for 2 ** (scale - 128)

    @property
    def block(self) -> int:
        """How many weights a block has."""
        return self.codes.count

    @property
    def scale_count(self) -> int:
        return len(self.scale_bytes) // self.scale_type.itemsize

    @property
    def code_type(self) -> DType:
        return dtypes.int8 if self.codes.is_signed else dtypes.uint8


def _runs(width: int, byte: int, count: int, run: int) -> Bits:
    """Numbers fill the lowest bits of `run` bytes, then their next bits, and so on, and then the next `run` bytes."""
    axes = (count * width // (8 * run), 8 * run), (8 // width, width), (run, 8)
    return Bits(width, 8 * byte, *zip(*(axis for axis in axes if axis[0] > 1)))


_NIBBLES = (_runs(4, 0, 32, 16),)
_FIVE_BITS = (_runs(4, 4, 32, 16), _runs(1, 0, 32, 1))
_K_FACTORS = Integers((Bits(4, 0, (2, 4), (64, 8)), Bits(2, 4, (2, 4), (2, 8))))
_K_MINIMUMS = Integers((Bits(4, 32, (2, 4), (36, 8)), Bits(2, 36, (2, 4), (2, 8))))
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

WEIGHT_FORMATS = {
    format.name: format
    for format in (
        Format("Q4_0", 18, range(2), range(2, 18), Integers(_NIBBLES, zero=8)),
        Format("Q4_1", 20, range(4), range(4, 20), Integers(_NIBBLES)),
        Format("Q5_0", 22, range(2), range(2, 22), Integers(_FIVE_BITS, zero=16)),
        Format("Q5_1", 24, range(4), range(4, 24), Integers(_FIVE_BITS)),
        Format("Q8_0", 34, range(2), range(2, 34), Integers((_runs(8, 0, 32, 32),), is_signed=True)),
        Format(
            "Q2_K", 84, range(80, 84), range(80),
            codes=Integers((_runs(2, 16, 256, 32),)),
            factors=Integers((Bits(4, 0, (16,), (8,)),)),
            minimums=Integers((Bits(4, 4, (16,), (8,)),)),
        ),
        Format(
            "Q3_K", 110, range(108, 110), range(108),
            codes=Integers((_runs(2, 32, 256, 32), _runs(1, 0, 256, 32)), zero=4),
            factors=Integers((_runs(4, 96, 16, 8), _runs(2, 104, 16, 4)), zero=32),
        ),
        Format("Q4_K", 144, range(4), range(4, 144), Integers((_runs(4, 12, 256, 32),)), _K_FACTORS, _K_MINIMUMS),
        Format(
            "Q5_K", 176, range(4), range(4, 176),
            codes=Integers((_runs(4, 44, 256, 32), _runs(1, 12, 256, 32))),
            factors=_K_FACTORS,
            minimums=_K_MINIMUMS,
        ),
        Format(
            "Q6_K", 210, range(208, 210), range(208),
            codes=Integers((_runs(4, 0, 256, 64), _runs(2, 128, 256, 32)), zero=32),
            factors=Integers((_runs(8, 192, 16, 16),), is_signed=True),
        ),
        Format("IQ4_NL", 18, range(2), range(2, 18), Integers(_NIBBLES, table=_UNEVEN)),
        Format(
            "IQ4_XS", 136, range(2), range(136),  # the scale is among the codes too, which makes them whole words
            codes=Integers((_runs(4, 8, 256, 16),), table=_UNEVEN),
            factors=Integers((_runs(4, 4, 8, 1), _runs(2, 2, 8, 1)), zero=32),
        ),
        Format("MXFP4", 17, range(1), range(1, 17), Integers(_NIBBLES, table=_DOUBLED_FP4), scale_type=dtypes.uint8),
    )
}  # fmt: skip
FLOAT_TYPES = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}

# Those that tgd itself quantises to, each with the type and the number of a block's codes.
FORMATS = {"q8_0": (dtypes.int8, BLOCK), "q4_0": (dtypes.uint8, BLOCK // 2)}
NIBBLE_ZERO = 8  # the code of q4_0 that stands for 0


def pack(rows: Array, format: str) -> tuple[Array, Array]:
    """The scales and the codes, each as (rows, blocks, numbers in a block)."""
    blocks = rows.astype(np.float32).reshape(len(rows), -1, BLOCK)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = np.abs(peaks) / 127 if format == "q8_0" else peaks / -8
    with np.errstate(all="ignore"):
        steps = blocks * np.where(scales == 0, 0, 1 / scales)
        if format == "q8_0":
            whole = np.trunc(steps)
            codes = (whole + np.trunc(2 * (steps - whole))).astype(np.int8)  # halves round away from zero
        else:
            nibbles = np.minimum((steps + 8.5).astype(np.uint8), 15)
            codes = nibbles[..., : BLOCK // 2] | nibbles[..., BLOCK // 2 :] << 4
        return scales.astype(np.float16), codes
