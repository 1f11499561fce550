"""Sums that are left in parts, and are joined so that many take one collective.

A sum is all-reduced, unless its node is a SHARD. Then each device needs only its own part, which a reduce-scatter
brings it for half of the bytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tgd.compiler.ir.arguments import Split
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, UOp
from tgd.compiler.shard.exchanges import from_front, to_front
from tgd.compiler.shard.layouts import conform
from tgd.compiler.shard.pieces import SMALL, Shards, cuts, home, join, put, reshape, size_in_bytes
from tgd.compiler.sizes import capacity, is_static

_PER_DEVICE = 1 << 20  # bytes, so that a ring's chunks stay large however many devices there are


class Bucket:
    """`sums` has the parts of each node that is waiting in it."""

    def __init__(self, devices: int) -> None:
        self.sums: dict[UOp, Shards] = {}
        self._capacity = _PER_DEVICE * max(4, devices)

    def is_full(self) -> bool:
        return sum(size_in_bytes(each.parts[0]) for each in self.sums.values()) >= self._capacity

    def exchange(self) -> Iterator[tuple[UOp, Shards]]:
        """Empties the bucket, and gives each node's finished parts."""
        sums, self.sums = self.sums, {}
        groups: defaultdict[object, list[UOp]] = defaultdict(list)
        for node, ((part, *_), _, op) in sums.items():
            groups[node if self._goes_alone(node, part) else (node.device, part.dtype, op, _is_even(node))].append(node)
        for nodes in groups.values():
            totals = [sums[node] for node in nodes]
            if len(nodes) > 1:
                totals = _scattered(totals, [n.arg.split for n in nodes]) if _is_even(nodes[0]) else _reduced(totals)
            for node, total in zip(nodes, totals):
                parts, split, _ = _in_place(total, _split_of(node))
                yield node, Shards(tuple(part.cast(node.dtype) for part in parts), split)

    def _goes_alone(self, node: UOp, part: UOp) -> bool:
        """Only equal parts can share a reduce-scatter. Small sums with unequal ones share an all-reduce instead."""
        is_uneven = _split_of(node) is not None and not _is_even(node)
        return not is_static(part.shape) or size_in_bytes(part) >= (SMALL if is_uneven else self._capacity)


def _split_of(node: UOp) -> Split | None:
    return node.arg.split if node.op is Op.SHARD else None


def _is_even(node: UOp) -> bool:
    """Whether it is to be split into equal parts that are not empty."""
    return (split := _split_of(node)) is not None and len(set(split.sizes)) == 1 and capacity(node.shape) > 0


def _in_place(value: Shards, split: Split | None) -> Shards:
    return conform(value, [home(part) for part in value.parts], split)


def _reduced(sums: Sequence[Shards]) -> list[Shards]:
    """One all-reduce of them all."""
    totals = _in_place(_joined(sums, ()), None).parts
    return [Shards(parts) for parts in _taken_apart(totals, [each.parts[0].shape for each in sums])]


def _scattered(sums: Sequence[Shards], splits: Sequence[Split]) -> list[Shards]:
    """One reduce-scatter of them all, as a matrix that has a row for each device."""
    fronts = [each._replace(parts=tuple(to_front(p, s.axis) for p in each.parts)) for each, s in zip(sums, splits)]
    count = len(splits[0].sizes)
    rows = _in_place(_joined(fronts, (count,)), Split(0, (1,) * count)).parts
    shapes = [put(each.parts[0].shape, 0, split.sizes[0]) for each, split in zip(fronts, splits)]
    found = zip(_taken_apart(rows, shapes), splits)
    return [Shards(tuple(from_front(part, split.axis) for part in parts), split) for parts, split in found]


def _joined(sums: Sequence[Shards], rows: tuple[int, ...]) -> Shards:
    """Each is made a vector, or a matrix of so many rows, and they are put side by side."""
    joined = (
        join([reshape(part, (*rows, capacity(part.shape) // capacity(rows))) for part in parts], len(rows))
        for parts in zip(*(each.parts for each in sums))
    )
    return sums[0]._replace(parts=tuple(joined))


def _taken_apart(totals: Sequence[UOp], shapes: Sequence[Shape]) -> list[tuple[UOp, ...]]:
    """For each shape, its run of each device's total."""
    runs = Split(0, tuple(map(capacity, shapes)))
    pieces = zip(*(cuts(reshape(total, (sum(runs.sizes),)), runs) for total in totals))
    return [tuple(reshape(piece, shape) for piece in own) for own, shape in zip(pieces, shapes)]
