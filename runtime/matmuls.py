"""Matrix products as a kind of program, for a device that has a vendor's library for them.

The source is a line of JSON for each product. A launch passes its buffers, and then its variables.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from tgd.runtime.expr import Expr

MAX_CALLS = 64  # for one product, as a library's call takes only the first axis of its batch


class Matrix(Struct, frozen=True):
    """In elements. Either its rows or its columns have a stride of 1, and no two elements share a place."""

    argument: int
    dtype: Literal["float32", "float16", "bfloat16"]
    offset: Expr
    strides: tuple[int, int]
    batch_strides: tuple[int, ...]


class Matmul(Struct, frozen=True):
    """`result = left @ right`, summed in float32. The result is row-major, and the operands have one type."""

    name: str
    result: Matrix
    left: Matrix
    right: Matrix
    rows: Expr
    columns: Expr
    depth: Expr
    batch: tuple[Expr, ...]
    variables: tuple[str, ...]
    allows_tf32: bool = False
