"""Tensors that are joined by copying each into its place, and how those grow in a loop such as `x = x.cat(row)`.

Joins within joins would each have a shape, and so a kernel, of their own. So a join that is yet to be computed takes
more parts. A long one is a slice of a larger tensor, whose margins save laying it out anew for each.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tgd.client.lazy.nodes import LazyNode, as_lazy
from tgd.client.lazy.tracing import TRACER
from tgd.client.lazy.values import is_computed
from tgd.compiler.ir.arguments import Place, StridedSlice
from tgd.compiler.ir.ops import Home, Lineage, Op
from tgd.compiler.ir.uop import Shape, Size, UOp
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.sizes import is_static, tidy

_FUSED_PARTS = 4  # more parts than this are copied into place one by one, so that each element is looked at once
_LONG = 16  # parts


def note_join(result: LazyNode, parts: Sequence[UOp], axis: int) -> None:
    result.joined = axis, sum(_count(part, axis) for part in parts)


def joined_by_copies(parts: Sequence[UOp], axis: int, shape: Shape) -> UOp | None:
    """The parts side by side, or None if they are better fused into what uses them."""
    home = parts[0].device
    assert home
    *starts, _ = map(tidy, itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    placed, counts = list(zip(parts, starts)), [_count(part, axis) for part in parts]
    # A join on several devices is replicated, and margins need fixed sizes.
    is_plain = not isinstance(home, tuple) and all(part.device is home and is_static(part.shape) for part in parts)
    longest = counts.index(max(counts))
    if is_plain and counts[longest] > 1 and parts[longest].op is not Op.WHERE:
        joined, start = placed.pop(longest)
        return _extended(joined, int(start), placed, axis, shape, sum(counts) > _LONG)
    if is_plain and _is_appended_to_result(parts, axis, shape):
        placed = [(p if is_computed(p) else LazyNode(Op.CONTIGUOUS, p.dtype, (p,)), start) for p, start in placed]
    elif (sum(counts) if is_plain else len(parts)) <= _FUSED_PARTS:
        return None
    return _filled(_empty(parts[0], shape, home), placed, axis)


def _count(node: UOp, axis: int) -> int:
    """How many parts it stands for."""
    joined_axis, parts = as_lazy(node).joined or (axis, 1)
    return parts if joined_axis == axis and not is_computed(node) else 1


def _is_appended_to_result(parts: Sequence[UOp], axis: int, shape: Shape) -> bool:
    """As in a loop that reads at each turn. Along the outermost axis, copies do that with no kernel."""
    if TRACER.get() or any(size != 1 for size in shape[:axis]) or any(p.lineage is Lineage.LIVE for p in parts):
        return False
    return any(is_computed(p) and storage_of(p).arg.computed_at and 2 * p.shape[axis] > shape[axis] for p in parts)


def _extended(joined: UOp, start: int, others: list[tuple[UOp, Size]], axis: int, shape: Shape, is_long: bool) -> UOp:
    """`start` is where the earlier join goes in the result."""
    assert joined.device
    whole, margin = (joined.src[0], joined.arg.starts[axis]) if joined.op is Op.SLICE else (joined, 0)
    size, shift = int(shape[axis]), margin - start
    if shift < 0 or shift + size > int(whole.shape[axis]):
        inner = _contents(whole, axis)
        others = ([(joined, start)] if inner is None else [(part, at - shift) for part, at in inner]) + others
        shift = size // 4 if is_long else 0
        whole = _empty(joined, _with(shape, axis, size + 2 * shift), joined.device)
    whole = _filled(whole, [(part, at + shift) for part, at in others], axis)
    return whole if whole.shape == shape else LazyNode(Op.SLICE, whole.dtype, (whole,), _region(shape, axis, shift))


def _contents(whole: UOp, axis: int) -> list[tuple[UOp, Size]] | None:
    """Each part and its start, unless some of them have been computed into it."""
    found = []
    while whole.op is Op.UPDATE:
        found.append((whole.src[1], whole.arg.starts[axis]))
        whole = whole.src[0]
    return found[::-1] if whole.op is Op.EMPTY else None


def _empty(part: UOp, shape: Shape, home: Home) -> UOp:
    return LazyNode(Op.EMPTY, part.dtype, (), Place(shape, home, object()))


def _filled(whole: UOp, placed: Sequence[tuple[UOp, Size]], axis: int) -> UOp:
    for part, start in placed:
        whole = LazyNode(Op.UPDATE, whole.dtype, (whole, part), _region(part.shape, axis, start))
    return whole


def _region(shape: Shape, axis: int, start: Size) -> StridedSlice:
    return StridedSlice(_with((0,) * len(shape), axis, start), (1,) * len(shape), shape)


def _with(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
