"""For each operation on tensors that span devices: the layout that its sources need, and what each device then does.

An operation is local wherever its sources' split allows. Where it does not, they are made whole first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tgd.compiler.ir.arguments import Place, Split, Stored, StridedSlice
from tgd.compiler.ir.ops import ARITHMETIC, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.schedule.turns import names_turn
from tgd.compiler.shard.layouts import conform
from tgd.compiler.shard.pieces import Shards, home, part_shapes, put, starts_of
from tgd.compiler.shard.ranks import Asymmetric, ranks_of, require_alike
from tgd.compiler.sizes import capacity, exact_quotient, product
from tgd.runtime import dtypes
from tgd.runtime.buffer import Owner

_LINEAR = frozenset({Op.RESHAPE, Op.PERMUTE, Op.MARK})


def keeps_pending(node: UOp, sources: Sequence[Shards]) -> bool:
    """Whether the node can be worked out on parts that are yet to be combined, which puts off their exchange."""
    first = sources[0].parts[0]
    is_wide = first.dtype is not node.src[0].dtype  # a cast has been put off too
    match node.op:
        case Op.COPY:  # a cheaper collective than an all-reduce will do
            return not is_wide
        case Op.SHARD:
            return node.arg.split is not None and (node.device == node.src[0].device or not is_wide)
        case Op.CAST:  # that of a sum of 16-bit floats, which is taken in float32
            return node.dtype.is_half and first.dtype is dtypes.float32 and not is_wide
        case Op.ADD:  # so micro-batches share one all-reduce. Only they may skip a rounding for that
            kinds = {(source.pending, source.parts[0].shape, source.parts[0].dtype) for source in sources}
            return kinds == {(Op.ADD, node.shape, first.dtype)} and (not is_wide or names_turn(node.src[0]))
    return node.op in _LINEAR or names_turn(node)


def distribute_node(node: UOp, sources: Sequence[Shards]) -> Shards:
    if node.op is Op.COPY:
        return conform(sources[0], [node.arg], None)
    assert isinstance(node.device, tuple)
    if sources and sources[0].pending and node.device == node.src[0].device:
        return _still_pending(node, sources)
    result = _Rules(node, sources, node.device).apply()
    if result.split and ranks_of(node.device[:1]):
        require_alike(result.split.sizes)
    return result


def _still_pending(node: UOp, sources: Sequence[Shards]) -> Shards:
    """A cast or a split is left to the bucket that combines the parts."""
    if node.op in (Op.CAST, Op.SHARD):
        return sources[0]
    parts = (UOp(node.op, src[0].dtype, src, node.arg) for src in zip(*(source.parts for source in sources)))
    return sources[0]._replace(parts=tuple(parts))


class _Rules:
    def __init__(self, node: UOp, sources: Sequence[Shards], devices: tuple[Owner, ...]) -> None:
        self.node = node
        self.sources = sources
        self.devices = devices
        self.ranks = ranks_of(devices[:1])  # if one stands for them all

    def apply(self) -> Shards:
        node, op, devices = self.node, self.node.op, self.devices
        if op in ARITHMETIC:
            split = self._leading_split(range(len(node.src)))
            return self._each(split, [self._operand(which, split) for which in range(len(node.src))])
        match op:
            case Op.BUFFER:
                shapes = enumerate(zip(part_shapes(node.shape, node.arg.split, len(devices)), devices))
                parts_ = (UOp(op, node.dtype, (), Stored(s, d, (node.arg.storage, at))) for at, (s, d) in shapes)
                return Shards(tuple(parts_), node.arg.split)
            case Op.EMPTY | Op.IOTA | Op.FILL:
                return Shards(tuple(UOp(op, node.dtype, node.src, node.arg._replace(device=d)) for d in devices))
            case Op.SHARD:
                return conform(self.sources[0], devices, node.arg.split)
            case Op.JOIN:
                return Shards(tuple(source.parts[0] for source in self.sources), node.arg.split)
            case Op.ASSIGN:
                split = self.sources[0].split
                return self._each(split, [self._operand(0, split), self._operand(1, split)])
            case Op.GATHER:
                return self._gather()
            case Op.SCATTER:
                return self._scatter()
            case Op.UPDATE:
                return self._update()
            case Op.CUSTOM:
                kernels, splits, _, position, _ = node.arg
                operands = [self._laid_out(which, split) for which, split in enumerate(splits)]
                return self._each(splits[position], operands, [node.arg._replace(kernels=(k,)) for k in kernels])
        return self._of_one_source()

    def _each(
        self, split: Split | None, operands: Sequence[Sequence[UOp]], args: Sequence[Any] | None = None
    ) -> Shards:
        """The same operation on each device."""
        node, args = self.node, args or [self.node.arg] * len(self.devices)
        if self.ranks:
            require_alike(args)
        parts = (UOp(node.op, node.dtype, tuple(src), arg) for arg, *src in zip(args, *operands))
        return Shards(tuple(map(_unsliced, parts)), split)

    def _laid_out(self, which: int, split: Split | None) -> Sequence[UOp]:
        if self.node.src[which].device is None:
            return [self.node.src[which]] * len(self.devices)
        return conform(self.sources[which], self.devices, split).parts

    def _operand(self, which: int, split: Split | None) -> Sequence[UOp]:
        """A source that broadcasts against a result with this split."""
        shape = self.node.src[which].shape
        axis = split.axis - len(self.node.shape) + len(shape) if split else -1
        is_split = split is not None and axis >= 0 and shape[axis] == sum(split.sizes)
        return self._laid_out(which, Split(axis, split.sizes) if split and is_split else None)

    def _leading_split(self, candidates: Sequence[int]) -> Split | None:
        """That of the largest source, so that the least has to move."""
        for which in sorted(candidates, key=lambda which: -capacity(self.node.src[which].shape)):
            if split := self.sources[which].split:
                axis = split.axis + len(self.node.shape) - len(self.node.src[which].shape)
                if self.node.shape[axis] == sum(split.sizes):
                    return Split(axis, split.sizes)
        return None

    def _of_one_source(self) -> Shards:
        node, [source] = self.node, self.sources
        if (old := source.split) is None:
            return self._each(None, [source.parts])
        if node.op is Op.FOLD and old.axis in node.arg.axes:
            folds = zip(source.parts, self._each(None, [source.parts]).parts)
            return Shards(tuple(part if part.shape == fold.shape else fold for part, fold in folds), None, node.arg.op)
        if node.op in (Op.SLICE, Op.PAD):
            if local := (_sliced if node.op is Op.SLICE else _padded)(node.arg, old):
                return self._each(
                    Split(old.axis, tuple(int(part.sizes[old.axis]) for part in local)), [source.parts], local
                )
        elif new := _carried(node, old):
            shapes = part_shapes(node.shape, new, len(self.devices))
            if node.op in (Op.WINDOW, Op.UNWINDOW):
                return self._each(new, [source.parts], [node.arg._replace(shape=shape) for shape in shapes])
            return self._each(new, [source.parts], shapes if node.op in (Op.RESHAPE, Op.EXPAND) else None)
        if self.ranks and node.op in (Op.SLICE, Op.PAD, Op.WINDOW, Op.UNWINDOW):
            raise Asymmetric  # each device can then fetch its own edges
        return self._each(None, [self._laid_out(0, None)])

    def _local_indices(self, split: Split) -> list[UOp]:
        """The indices as each device counts them. Those of other devices are out of its range."""
        wide = dtypes.int32 if dtypes.promote(self.node.src[1].dtype, dtypes.int32) is dtypes.int32 else dtypes.int64
        starts: Sequence[Any]
        starts = [UOp(Op.SIZE, wide, (), self.ranks.start_of(split.sizes[0]))] if self.ranks else starts_of(split.sizes)
        return [part.cast(wide) - start for part, start in zip(self._laid_out(1, None), starts)]

    def _gather(self) -> Shards:
        table, axis = self.sources[0], self.node.arg
        if table.split and table.split.axis == axis:
            indices = self._local_indices(table.split)
            found = zip(self._each(None, [table.parts, indices]).parts, indices, table.split.sizes)
            # The other devices add -0.0, which alone leaves every float as it is.
            masked = (((at >= 0) & (at < size)).where(part, part.like(-0.0)) for part, at, size in found)
            return Shards(tuple(masked), None, Op.ADD)
        split = self._leading_split([0, 1])
        whole_table = split and split.axis == axis
        return self._each(split, [self._operand(0, None if whole_table else split), self._operand(1, split)])

    def _scatter(self) -> Shards:
        node, (old, _, new), (axis, op) = self.node, self.sources, self.node.arg
        if old.split and old.split.axis == axis:
            return self._each(old.split, [old.parts, self._local_indices(old.split), self._laid_out(2, None)])
        is_fresh = storage_of(node.src[0]).op is Op.FILL
        if not (is_fresh and new.split and new.split.axis == axis):
            split = old.split or (new.split if is_fresh else None)
            return self._each(split, [self._operand(which, split) for which in range(3)])
        if op is not Op.ADD:
            return self._each(None, [self._laid_out(which, None) for which in range(3)])
        # The gradient of an embedding: each device adds up its own rows, and the sums are combined later.
        first, *others = self._laid_out(0, None)
        if self.ranks:
            require_alike([storage_of(node.src[0]).src[0] is node.like(0), True])
        zeros = (UOp(Op.FILL, node.dtype, (node.like(0),), Place(node.shape, home(other))) for other in others)
        return self._each(None, [[first, *zeros], self._laid_out(1, new.split), new.parts])._replace(pending=Op.ADD)

    def _update(self) -> Shards:
        split = self.sources[0].split
        if split and (local := _sliced(self.node.arg, split)):
            sizes = tuple(int(part.sizes[split.axis]) for part in local)
            return self._each(split, [self.sources[0].parts, self._laid_out(1, Split(split.axis, sizes))], local)
        return conform(self._each(None, [self._laid_out(0, None), self._laid_out(1, None)]), self.devices, split)


def _unsliced(part: UOp) -> UOp:
    """A slice that takes all of a device's part is that part, which a kernel can then update in place."""
    is_whole = part.op is Op.SLICE and part.shape == part.src[0].shape and set(part.arg.steps) == {1}
    return part.src[0] if is_whole and all(start == 0 for start in part.arg.starts) else part


def _carried(node: UOp, old: Split) -> Split | None:
    """The result's split, if the operation can leave each element on its device."""
    before, after = node.src[0].shape, node.shape
    match node.op:
        case Op.PERMUTE:
            return Split(node.arg.index(old.axis), old.sizes)
        case Op.EXPAND:
            axis = old.axis + len(after) - len(before)
            return Split(axis, old.sizes) if after[axis] == before[old.axis] else None
        case Op.WINDOW | Op.UNWINDOW:
            return old if old.axis < len(after) - 2 * len(node.arg.strides) else None
        case Op.RESHAPE:
            # Each part has to be whole slices along an axis that has as much outside it as the old one had.
            outside, inside = product(before[: old.axis]), product(before[old.axis + 1 :])
            for axis in reversed(range(len(after))):
                if product(after[:axis]) == outside:
                    slab = product(after[axis + 1 :])
                    sizes = [exact_quotient(product((size, inside)), slab) for size in old.sizes]
                    fixed = tuple(size for size in sizes if isinstance(size, int))
                    return Split(axis, fixed) if len(fixed) == len(sizes) and sum(fixed) == after[axis] else None
            return None
    return old


def _along(region: StridedSlice, axis: int) -> tuple[int, int, int] | None:
    start, step, size = region.starts[axis], region.steps[axis], region.sizes[axis]
    return (start, step, size) if isinstance(start, int) and isinstance(size, int) and step > 0 else None


def _local(region: StridedSlice, axis: int, start: int, size: int) -> StridedSlice:
    return region._replace(starts=put(region.starts, axis, start), sizes=put(region.sizes, axis, size))


def _sliced(region: StridedSlice, split: Split) -> list[StridedSlice] | None:
    """The points of the region that fall in each part."""
    if (line := _along(region, split.axis)) is None:
        return None
    start, step, count = line
    local = []
    for offset, size in zip(starts_of(split.sizes), split.sizes):
        first, end = (min(max(-((start - edge) // step), 0), count) for edge in (offset, offset + size))
        local.append(_local(region, split.axis, start + first * step - offset if end > first else 0, end - first))
    return local


def _padded(region: StridedSlice, split: Split) -> list[StridedSlice] | None:
    """Each part keeps its elements and the padding after them. The first has what comes before, too."""
    if (line := _along(region, split.axis)) is None:
        return None
    start, step, total = line
    landings = [start + step * offset for offset in starts_of(split.sizes)]
    edges = [0, *(min(max(landing, 0), total) for landing in landings[1:]), total]
    return [_local(region, split.axis, at - low, high - low) for at, low, high in zip(landings, edges, edges[1:])]
