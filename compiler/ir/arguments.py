"""The arguments of the operations on tensors. Those of a kernel's operations are beside them, in `ops.py`."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from tgd.compiler.ir.ops import Home, Op
from tgd.compiler.ir.uop import Shape, UOp
from tgd.runtime.buffer import Owner


class Split(NamedTuple):
    """How much of an axis each of a tensor's devices holds."""

    axis: int
    sizes: tuple[int, ...]


class Sharding(NamedTuple):
    device: tuple[Owner, ...]
    split: Split | None


class Place(NamedTuple):
    shape: Shape
    device: Home
    note: object = None  # keeps one EMPTY apart from another


class Stored(NamedTuple):
    """Row-major elements. Where a size varies, the layout is that of its upper bound."""

    shape: Shape
    device: Home
    storage: Any  # the compiler only tells one from another
    split: Split | None = None
    computed_at: int = 0  # a later result has a greater one; 0 if it was given rather than computed


class StridedSlice(NamedTuple):
    starts: Shape
    steps: tuple[int, ...]
    sizes: Shape  # of the result; for an UPDATE, of the part


class Windows(NamedTuple):
    """Windows slide along the last `len(strides)` axes, and add as many axes at the end."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    shape: Shape  # of the result


class Fold(NamedTuple):
    op: Op
    axes: tuple[int, ...]
    block: int | None = None  # reduce the first of the axes only in runs of this many elements


class Scatter(NamedTuple):
    axis: int
    op: Op | None  # how a new element combines with the old one; None replaces it


class Exchange(NamedTuple):
    """A collective, as the argument of a CALL. "scatter" and "gather" are between one device and all the ranks."""

    name: Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "scatter", "gather"]
    op: Op = Op.ADD
    blocks: tuple[int, ...] = ()  # each device's elements


class Custom(NamedTuple):
    kernels: tuple[UOp, ...]  # one for each device
    splits: tuple[Split | None, ...]  # of each tensor, as the kernels expect it
    outputs: tuple[int, ...]  # the positions of those that they write
    position: int
    gradient: Any = None  # a note for autograd, which the compiler ignores
