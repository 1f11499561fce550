"""Shifts and windows along a split axis. Each device computes its own share, and gets only the edges that it lacks.

A slice or a padding leaves its elements where they are, so the borders between its parts are shifted. Each node
therefore remembers its *origin*, the split that it had before any such shift. Shifted operands meet at the origin's
borders, and a result that is as long as its origin takes that split again. So a stencil in a loop does not drift.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping

from tgd.compiler.ir.arguments import Split
from tgd.compiler.ir.ops import ARITHMETIC, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.shard.layouts import conform
from tgd.compiler.shard.pieces import Shards, home, put, starts_of
from tgd.compiler.shard.regions import Regions, is_fixed, moved, overlap, placed, runs, whole, zeros
from tgd.compiler.sizes import capacity

_SHIFTS = frozenset({Op.SLICE, Op.PAD, Op.WINDOW, Op.UNWINDOW, Op.FOLD})  # they may change the split axis's length
_GIVEN = frozenset({Op.SHARD, Op.JOIN})  # their split is the program's choice


class Halos:
    """`shards` has the parts of the nodes that have been distributed so far."""

    def __init__(self, shards: Mapping[UOp, Shards]) -> None:
        self._shards = shards
        self._origins: dict[UOp, Split] = {}  # with the axis as the node itself numbers it
        self.regions = Regions(shards, self._origins)

    def rewrite(self, node: UOp) -> Shards | None:
        """The node's parts, or None if it has no need of edges."""
        if not isinstance(node.device, tuple) or self._origins.keys().isdisjoint(node.src) or not is_fixed(node):
            return None
        if node.op in ARITHMETIC:
            return self._aligned(node)
        match node.op:
            case Op.SLICE | Op.PAD:
                return self._shifted_back(node)
            case Op.WINDOW:
                return self._windows(node)
            case Op.UNWINDOW:
                return self._landed([node])
            case Op.FOLD:
                return self._folded(node)
        return None

    def note(self, node: UOp) -> None:
        """Finds the origin of a node that has just been distributed."""
        split = self._shards[node].split
        sources = [source for source in node.src if source in self._origins and node.op not in _GIVEN]
        if split is None:
            if sources and node.op in (Op.SLICE, Op.PAD, Op.EXPAND) and len(node.shape) == len(sources[0].shape):
                self._origins[node] = self._origins[sources[0]]  # it need not be gathered for a user that is split
            return
        related, length = [source for source in sources if self._leads_to(source, node, split)], sum(split.sizes)
        self._origins[node] = Split(split.axis, self._nearest_origin(related, length)) if related else split

    def _leads_to(self, source: UOp, user: UOp, split: Split) -> bool:
        """Whether the user's split is the source's, give or take a shift."""
        if user.op in ARITHMETIC:
            axis = self._origins[source].axis - len(source.shape)
            return axis == split.axis - len(user.shape) and source.shape[axis] == user.shape[axis]
        own = self._shards[source].split
        return user.op in _SHIFTS or (own is not None and own.sizes == split.sizes)

    def _nearest_origin(self, nodes: Iterable[UOp], length: int) -> tuple[int, ...]:
        return min((self._origins[node].sizes for node in nodes), key=lambda sizes: abs(sum(sizes) - length))

    def _shifted_back(self, node: UOp) -> Shards | None:
        """A slice or a padding that is as long as its origin, as each half of a roll is."""
        source, origin = node.src[0], self._origins[node.src[0]]
        line = tuple(values[origin.axis] for values in node.arg)
        if abs(line[1]) != 1 or line[2] != sum(origin.sizes) or line == (0, 1, source.shape[origin.axis]):
            return None
        boxes = (put(whole(node), origin.axis, run) for run in runs(origin.sizes))
        parts = [self.regions.through_view(node, box, at) for at, box in enumerate(boxes)]
        return Shards(tuple(parts), origin)

    def _aligned(self, node: UOp) -> Shards | None:
        """Arithmetic on operands that are shifted against each other."""
        rank = len(node.shape)
        axes = {s: self._origins[s].axis + rank - len(s.shape) for s in node.src if s in self._origins}
        spanning = [s for s, axis in axes.items() if s.shape[self._origins[s].axis] == node.shape[axis]]
        splits = {s: split for s in spanning if (split := self._shards[s].split)}
        if not splits or len(set(axes.values())) > 1 or len(spanning) < len(axes):
            return None
        if len(splits) == len(axes) and len({split.sizes for split in splits.values()}) == 1:
            return None
        most = max(capacity(source.shape) for source in splits)
        largest = [source for source in splits if capacity(source.shape) == most]
        axis = axes[largest[0]]
        length = int(node.shape[axis])
        origin = self._nearest_origin(largest, length)
        # The origin's borders, with the change in length shared between both ends, but no further than an operand's.
        wanted = (border + int((length - sum(origin)) / 2) for border in starts_of(origin))
        given = zip(*(starts_of(splits[source].sizes) for source in largest))
        sizes = _sizes([min(max(border, min(each)), max(each)) for border, each in zip(wanted, given)], length)
        operands = [self._operand(node, source, axis - rank + len(source.shape), sizes) for source in node.src]
        return Shards(tuple(node.with_src(sources) for sources in zip(*operands)), Split(axis, sizes))

    def _operand(self, user: UOp, source: UOp, axis: int, sizes: tuple[int, ...]) -> Iterable[UOp]:
        assert isinstance(user.device, tuple)
        if source.device is None:
            return [source] * len(sizes)
        if source in self._origins:
            return self.regions.parts(source, Split(axis, sizes))
        is_split = axis >= 0 and source.shape[axis] == sum(sizes)
        return conform(self._shards[source], user.device, Split(axis, sizes) if is_split else None).parts

    def _windows(self, node: UOp) -> Shards | None:
        """A window belongs to the device that holds its middle."""
        source = node.src[0]
        if (old := self._shards[source].split) is None or (slide := _slide(node, old.axis)) is None:
            return None
        (stride, span), axis = slide, old.axis
        count, origin = int(node.shape[axis]), self._origins[source].sizes
        borders = [-(((span - 1) // 2 - border) // stride) for border in starts_of(old.sizes)]
        sizes = origin if stride == 1 and sum(origin) == count else _sizes(borders, count)
        parts = []
        for at, run in enumerate(runs(sizes)):
            seen = self.regions.fetch(source, put(whole(source), axis, _covered(run, stride, span)), at)
            if seen.op is Op.WHERE and span > stride:  # or each element would be looked for once for each window
                seen = UOp(Op.CONTIGUOUS, seen.dtype, (seen,))
            parts.append(UOp(node.op, node.dtype, (seen,), node.arg._replace(shape=put(node.shape, axis, len(run)))))
        return Shards(tuple(parts), Split(axis, sizes))

    def _folded(self, node: UOp) -> Shards | None:
        """The sums in gradients: of windows over their offsets, and of the copies that padding has made of an edge."""
        chain = [node.src[0].src[0], node.src[0], node] if node.src[0].op is Op.CAST else [node.src[0], node]
        first, shards = chain[0], self._shards[node.src[0]]
        if (split := shards.split) is None or node.arg.op is not Op.ADD:
            return None
        if split.axis not in node.arg.axes:
            return self._landed(chain) if first.op is Op.UNWINDOW and is_fixed(first) else None
        if first.op is not Op.SLICE or sum(map(bool, split.sizes)) != 1:
            return None
        parts = (
            node.with_src((part,)) if size else zeros(node, put(whole(node), split.axis, range(0)), home(part))
            for part, size in zip(shards.parts, split.sizes)
        )
        return Shards(tuple(parts), Split(split.axis, tuple(min(size, 1) for size in split.sizes)))

    def _landed(self, chain: list[UOp]) -> Shards | None:
        """An UNWINDOW and its sum. Each device adds up its own windows, and sends only what hangs over its borders."""
        node, result, windows = chain[0], chain[-1], self._shards[chain[0].src[0]]
        if (old := windows.split) is None or (slide := _slide(node, old.axis)) is None:
            return None
        (stride, span), axis = slide, old.axis
        covered = [_covered(run, stride, span) for run in runs(old.sizes)]
        sums = [
            functools.reduce(
                lambda source, user: user.with_src((source,)),
                chain[1:],
                UOp(node.op, node.dtype, (part,), node.arg._replace(shape=put(node.shape, axis, len(run)))),
            )
            for part, run in zip(windows.parts, covered)
        ]
        length = int(node.shape[axis])
        sizes = _sizes([border * stride + (span - 1) // 2 for border in starts_of(old.sizes)], length)
        parts = []
        for own, run in zip(sums, runs(sizes)):
            pieces = []
            for total, theirs in zip(sums, covered):
                if shared := overlap(run, theirs):
                    piece = self.regions.send(total, put(whole(total), axis, moved(shared, -theirs.start)), home(own))
                    pieces.append(placed(piece, axis, shared.start - run.start, len(run)))
            nothing = zeros(result, put(whole(result), axis, run), home(own))
            parts.append(functools.reduce(UOp.__add__, pieces) if pieces else nothing)
        return Shards(tuple(parts), Split(axis, sizes))


def _slide(node: UOp, axis: int) -> tuple[int, int] | None:
    """The stride of windows along the axis, and how many elements one spans. None if they do not slide along it."""
    count = len(node.arg.strides)
    if not 0 <= (which := axis - (len(node.shape) - 2 * count)) < count:
        return None
    return node.arg.strides[which], node.arg.dilations[which] * (int(node.shape[axis + count]) - 1) + 1


def _covered(windows: range, stride: int, span: int) -> range:
    return range(windows[0] * stride, windows[-1] * stride + span) if windows else range(0)


def _sizes(starts: list[int], length: int) -> tuple[int, ...]:
    """Of the parts that start there, as far as the axis allows. The first starts at 0."""
    borders = [0, *(min(max(start, 0), length) for start in starts[1:]), length]
    return tuple(high - low for low, high in itertools.pairwise(borders))
