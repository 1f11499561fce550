"""ggml's q8_0 and q4_0: each run of 32 weights along a row is a float16 scale and 32 codes of 8 or 4 bits.

The scales and the codes are ggml's, bit for bit. They are kept as two arrays, so that a kernel loads each as its type.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tgd.runtime import dtypes

Array: TypeAlias = npt.NDArray[Any]

BLOCK = 32
NIBBLE_ZERO = 8  # the 4-bit code that stands for 0
FORMATS = {"q8_0": (dtypes.int8, BLOCK), "q4_0": (dtypes.uint8, BLOCK // 2)}  # a block's codes: their type and number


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
