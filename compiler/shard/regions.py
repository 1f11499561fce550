"""Brings any box of a split tensor to one of its devices, and sends only the elements that the device lacks.

A box is traced back through slices, padding and cheap arithmetic to the tensor that holds its data. So padding is
never sent, and the shifted slices of one tensor ask for the same edges, which then travel once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import TypeAlias

from tgd.compiler.ir.arguments import Place, Split, StridedSlice
from tgd.compiler.ir.ops import ARITHMETIC, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.shard.pieces import Shards, copy, home, put, starts_of
from tgd.compiler.sizes import is_static
from tgd.runtime import dtypes
from tgd.runtime.buffer import Owner

Box: TypeAlias = tuple[range, ...]  # consecutive positions along each axis

_MAX_DEPTH = 8  # operations that a box is traced back through, and that its device may compute a second time


def whole(node: UOp) -> Box:
    return tuple(range(int(size)) for size in node.shape)


def runs(sizes: Sequence[int]) -> list[range]:
    """The positions that each part holds."""
    return [range(start, start + size) for start, size in zip(starts_of(sizes), sizes)]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def moved(run: range, distance: int) -> range:
    return range(run.start + distance, run.stop + distance)


def is_fixed(node: UOp) -> bool:
    """Whether no variable has a say in the shape or the place of the node or of its sources."""
    is_placed = node.op not in (Op.SLICE, Op.PAD) or is_static(node.arg.starts)
    return is_placed and all(is_static(each.shape) for each in (node, *node.src))


def zeros(like: UOp, box: Box, device: Owner) -> UOp:
    return UOp(Op.FILL, like.dtype, (like.like(0),), Place(_shape(box), device))


def placed(piece: UOp, axis: int, start: int, size: int) -> UOp:
    """The piece among zeros, in an axis of this size."""
    rank = len(piece.shape)
    region = StridedSlice(put((0,) * rank, axis, start), (1,) * rank, put(piece.shape, axis, size))
    return _view(Op.PAD, piece, region)


class Regions:
    """`shards` grows as the graph is distributed. `spread` has the nodes that are split, or views of such a node."""

    def __init__(self, shards: Mapping[UOp, Shards], spread: Container[UOp]) -> None:
        self._shards = shards
        self._spread = spread
        self._sent: defaultdict[tuple[UOp, Owner], dict[Box, UOp]] = defaultdict(dict)  # by part and destination

    def parts(self, node: UOp, split: Split) -> list[UOp]:
        """The node's parts under another split."""
        return [self.fetch(node, put(whole(node), split.axis, run), at) for at, run in enumerate(runs(split.sizes))]

    def fetch(self, node: UOp, box: Box, at: int, depth: int = 0) -> UOp:
        """The box of the node, on its device number `at`."""
        parts, split = self._shards[node].parts, self._shards[node].split
        device = home(parts[at])
        if not all(box):
            return zeros(node, box, device)
        if split is None:
            traced = self._traced(node, box, at, depth) if node in self._spread else None
            return _cut(parts[at], box) if traced is None else traced
        axis = split.axis
        held = [(part, overlap(box[axis], run), run.start) for part, run in zip(parts, runs(split.sizes))]
        if held[at][1] != box[axis] and (traced := self._traced(node, box, at, depth)) is not None:
            return traced
        return _side_by_side(
            [self.send(part, put(box, axis, moved(run, -start)), device) for part, run, start in held if run], axis
        )

    def through_view(self, node: UOp, box: Box, at: int, depth: int = 0) -> UOp:
        """The box of a SLICE or a PAD, which need not have parts itself."""
        source, (starts, steps, _) = node.src[0], node.arg
        if all(box):
            lines = map(_before_slice if node.op is Op.SLICE else _before_pad, box, starts, steps, whole(source))
            inner, firsts = zip(*lines)
            if all(inner):
                found = self.fetch(source, inner, at, depth + 1)
                return _view(node.op, found, StridedSlice(firsts, steps, _shape(box)))
        return zeros(node, box, home(self._shards[source].parts[at]))

    def send(self, part: UOp, box: Box, device: Owner) -> UOp:
        piece = copy(_cut(part, box), device)
        if part.device is not device:
            self._sent[part, device][box] = piece
        return piece

    def sent_once(self) -> dict[UOp, Shards]:
        """All of the shards, with one transfer in the place of those that bring a device the same elements."""
        shared: dict[UOp, tuple[UOp, Box, Box]] = {}
        for (part, _), pieces in self._sent.items():
            for hull, boxes in _merged(list(pieces)):
                shared |= {pieces[box]: (part, hull, box) for box in boxes if box != hull}
        if not shared:
            return dict(self._shards)
        done: dict[UOp, UOp] = {}
        for node in toposort(part for each in self._shards.values() for part in each.parts):
            if node in shared:
                part, hull, box = shared[node]
                arrived = copy(_cut(done[part], hull), home(node))
                done[node] = _cut(arrived, tuple(moved(run, -outer.start) for run, outer in zip(box, hull)))
            else:
                done[node] = node.with_src(tuple([done[source] for source in node.src]))
        return {node: each._replace(parts=tuple([done[p] for p in each.parts])) for node, each in self._shards.items()}

    def _traced(self, node: UOp, box: Box, at: int, depth: int) -> UOp | None:
        """The box as computed from boxes of the node's sources, if that sends no more."""
        if depth == _MAX_DEPTH or not is_fixed(node):
            return None
        if node.op is Op.PAD or (node.op is Op.SLICE and all(abs(step) == 1 for step in node.arg.steps)):
            return self.through_view(node, box, at, depth)
        if not (node.op is Op.EXPAND or node.op in ARITHMETIC):
            return None
        spread = {source for source in node.src if source in self._spread}
        if len(spread) != 1 or spread.pop().dtype.itemsize > node.dtype.itemsize:
            return None
        if any(source.device not in (None, node.device) for source in node.src):
            return None
        sources = [self.fetch(s, _before_broadcast(box, s), at, depth + 1) if s.device else s for s in node.src]
        return UOp(node.op, node.dtype, tuple(sources), _shape(box) if node.op is Op.EXPAND else node.arg)


def _before_slice(run: range, start: int, step: int, _: range) -> tuple[range, int]:
    """The source's positions that a run of a slice reads, and where among those it starts."""
    first, last = start + step * run[0], start + step * run[-1]
    return range(min(first, last), max(first, last) + 1), max(first - last, 0)


def _before_pad(run: range, start: int, step: int, source: range) -> tuple[range, int]:
    """The source's positions that land in a run of its padded form, and where in that run the first one does."""
    near, far = (run[0], run[-1]) if step > 0 else (run[-1], run[0])
    inner = overlap(range(-((start - near) // step), (far - start) // step + 1), source)
    return inner, start + step * inner.start - run.start


def _before_broadcast(box: Box, source: UOp) -> Box:
    return tuple(range(1) if size == 1 else run for run, size in zip(box[len(box) - len(source.shape) :], source.shape))


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def _view(op: Op, node: UOp, region: StridedSlice) -> UOp:
    is_same = region.sizes == node.shape and not any(region.starts) and all(step == 1 for step in region.steps)
    return node if is_same else UOp(op, node.dtype, (node,), region)


def _cut(node: UOp, box: Box) -> UOp:
    return _view(Op.SLICE, node, StridedSlice(tuple(run.start for run in box), (1,) * len(box), _shape(box)))


def _side_by_side(pieces: Sequence[UOp], axis: int) -> UOp:
    """They are read where they are. Copying them together would cost as much as a stencil itself."""
    sizes = [int(piece.shape[axis]) for piece in pieces]
    total, rank = sum(sizes), len(pieces[0].shape)
    iota = UOp(Op.IOTA, dtypes.int32 if total < 1 << 31 else dtypes.int64, (), Place((total,), home(pieces[0])))
    positions = UOp(Op.RESHAPE, iota.dtype, (iota,), put((1,) * rank, axis, total))
    result = placed(pieces[0], axis, 0, total)
    for piece, start in zip(pieces[1:], starts_of(sizes)[1:]):
        result = (positions < start).where(result, placed(piece, axis, start, total))
    return result


def _merged(boxes: Sequence[Box]) -> list[tuple[Box, list[Box]]]:
    """Groups of boxes, each with a box around it that is no larger than its members are together."""
    groups: list[tuple[Box, list[Box]]] = []
    for box in sorted(boxes, key=_volume, reverse=True):
        for number, (hull, members) in enumerate(groups):
            wider = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(hull, box))
            if _volume(wider) <= _volume(hull) + _volume(box):
                groups[number] = wider, [*members, box]
                break
        else:
            groups.append((box, [box]))
    return groups


def _volume(box: Box) -> int:
    return math.prod(_shape(box))
