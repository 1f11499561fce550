"""A tensor's parts on several devices, and the few operations that cut, move and join them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tgd.compiler.ir.arguments import Place, Split, StridedSlice
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, Size, UOp
from tgd.compiler.sizes import capacity
from tgd.runtime.buffer import Owner

SMALL = 256 << 10  # bytes, that go directly to each device, for the fewest hops


class Shards(NamedTuple):
    """With no split and nothing pending, each part is the whole value."""

    parts: tuple[UOp, ...]
    split: Split | None = None
    pending: Op | None = None  # the parts have yet to be combined by this, and then cast to the tensor's type


def even_sizes(total: int, count: int) -> tuple[int, ...]:
    return tuple(total // count + (at < total % count) for at in range(count))


def starts_of(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))[:-1]


def senders(hosts: int, size: int) -> list[int]:
    """For each host after the first, the one that it gets a broadcast of so many bytes from.

    Unless the first can send every copy at little cost, those that have the data double in number at each hop.
    """
    return [0 if (hosts - 2) * size <= SMALL else at - (1 << at.bit_length() - 1) for at in range(1, hosts)]


def put(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def part_shapes(shape: Shape, split: Split | None, count: int) -> list[Shape]:
    return [put(shape, split.axis, size) for size in split.sizes] if split else [shape] * count


def home(node: UOp) -> Owner:
    assert node.device is not None and not isinstance(node.device, tuple)
    return node.device


def size_in_bytes(node: UOp) -> int:
    return capacity(node.shape) * node.dtype.itemsize


def _run(shape: Shape, axis: int, start: Size, size: int) -> StridedSlice:
    return StridedSlice(put((0,) * len(shape), axis, start), (1,) * len(shape), put(shape, axis, size))


def cut(node: UOp, axis: int, start: Size, size: int) -> UOp:
    return node if size == node.shape[axis] else UOp(Op.SLICE, node.dtype, (node,), _run(node.shape, axis, start, size))


def cuts(node: UOp, split: Split) -> list[UOp]:
    return [cut(node, split.axis, start, size) for start, size in zip(starts_of(split.sizes), split.sizes)]


def reshape(node: UOp, shape: Shape) -> UOp:
    return node if node.shape == shape else UOp(Op.RESHAPE, node.dtype, (node,), shape)


def empty(like: UOp, shape: Shape, device: Owner) -> UOp:
    return UOp(Op.EMPTY, like.dtype, (), Place(shape, device))


def copy(node: UOp, device: Owner) -> UOp:
    if node.device is device:
        return node
    return UOp(Op.COPY, node.dtype, (node,), device) if capacity(node.shape) else empty(node, node.shape, device)


def join(pieces: Sequence[UOp], axis: int) -> UOp:
    """Pieces on one device, end to end. Each is written straight into its place."""
    filled = [piece for piece in pieces if piece.shape[axis] != 0] or [pieces[0]]
    if len(filled) == 1:
        return filled[0]
    sizes = [int(piece.shape[axis]) for piece in filled]
    # Marked with its first piece, or all joins of one shape would start from the same memory, and have to copy it.
    place = Place(put(filled[0].shape, axis, sum(sizes)), home(filled[0]), id(filled[0]))
    whole = UOp(Op.EMPTY, filled[0].dtype, (), place)
    for piece, start, size in zip(filled, starts_of(sizes), sizes):
        whole = UOp(Op.UPDATE, whole.dtype, (whole, piece), _run(whole.shape, axis, start, size))
    return whole
