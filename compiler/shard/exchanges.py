"""A collective as one node, which becomes one step of the schedule. Each engine works out its own messages."""

from __future__ import annotations

from collections.abc import Sequence

from tgd.compiler.ir.arguments import Exchange, Place, Split
from tgd.compiler.ir.ops import VOID, Op
from tgd.compiler.ir.uop import Shape, UOp
from tgd.compiler.shard.pieces import home, put, reshape
from tgd.compiler.sizes import capacity, is_static
from tgd.runtime.buffer import Owner


def take_steps(devices: Sequence[Owner]) -> bool:
    """Whether each is on a host of its own, whose daemon knows the step."""
    is_apart = len({device.host for device in devices}) == len(devices) > 1
    return is_apart and all(device.info.takes_collectives for device in devices)


def all_reduce(parts: Sequence[UOp], op: Op) -> list[UOp]:
    if not capacity(parts[0].shape):
        return list(parts)
    return exchanged(Exchange("all_reduce", op), parts, [Place(part.shape, home(part)) for part in parts])


def reduce_scatter(parts: Sequence[UOp], op: Op, split: Split) -> list[UOp]:
    fronts = [to_front(part, split.axis) for part in parts]
    places = [Place(put(front.shape, 0, size), home(front)) for front, size in zip(fronts, split.sizes)]
    exchange = Exchange("reduce_scatter", op, blocks_of(fronts[0].shape, split))
    return [from_front(result, split.axis) for result in exchanged(exchange, fronts, places)]


def all_gather(parts: Sequence[UOp], split: Split) -> list[UOp]:
    fronts = [to_front(part, split.axis) for part in parts]
    places = [Place(put(front.shape, 0, sum(split.sizes)), home(front)) for front in fronts]
    exchange = Exchange("all_gather", Op.ADD, blocks_of(fronts[0].shape, split))
    return [from_front(result, split.axis) for result in exchanged(exchange, fronts, places)]


def is_even_swap(part: UOp, old: Split, new: Split) -> bool:
    """Whether every two devices swap as much, as they must for an all-to-all to be one step."""
    is_even = len(set(old.sizes)) == len(set(new.sizes)) == 1
    return is_even and old.axis != new.axis and is_static(part.shape) and capacity(part.shape) > 0


def all_to_all(parts: Sequence[UOp], old: Split, new: Split) -> list[UOp]:
    fronts = [to_front(part, new.axis) for part in parts]
    block, axis = put(fronts[0].shape, 0, new.sizes[0]), old.axis + (old.axis < new.axis)  # where the old one is now
    places = [Place((len(new.sizes), *block), home(front)) for front in fronts]
    return [
        from_front(reshape(from_front(blocks, axis), put(block, axis, sum(old.sizes))), new.axis)
        for blocks in exchanged(Exchange("all_to_all"), fronts, places)
    ]


def exchanged(exchange: Exchange, parts: Sequence[UOp], places: Sequence[Place]) -> list[UOp]:
    """It is a CALL on the parts, and then on memory for each result."""
    dtype, note = parts[0].dtype, UOp(Op.CALL, VOID, tuple(parts), exchange)
    rooms = [UOp(Op.EMPTY, dtype, (), place._replace(note=note)) for place in places]
    call = UOp(Op.CALL, VOID, (*parts, *rooms), exchange)
    return [UOp(Op.OUTPUT, dtype, (call,), at) for at in range(len(parts), len(call.src))]


def blocks_of(front: Shape, split: Split) -> tuple[int, ...]:
    return tuple(size * capacity(front[1:]) for size in split.sizes)


def to_front(node: UOp, axis: int) -> UOp:
    """Then each device's block is one run of memory."""
    return _permuted(node, (axis, *(other for other in range(len(node.shape)) if other != axis)))


def from_front(node: UOp, axis: int) -> UOp:
    return _permuted(node, (*range(1, axis + 1), 0, *range(axis + 1, len(node.shape))))


def _permuted(node: UOp, order: tuple[int, ...]) -> UOp:
    if order == tuple(sorted(order)):
        return node
    if (moved := [axis for axis in order if node.shape[axis] != 1]) == sorted(moved):
        return UOp(Op.RESHAPE, node.dtype, (node,), tuple(node.shape[axis] for axis in order))
    return UOp(Op.PERMUTE, node.dtype, (node,), order)
