"""Keeps a large product out of fusion, on a device with a library for it, by storing its result.

Fusion stores its operands, as it does for any product. One that the library cannot step through is copied.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tgd.compiler.ir.ops import ARITHMETIC, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.matmuls import as_product, library_types
from tgd.compiler.schedule.indexing import Index
from tgd.compiler.schedule.rewrites.factors import VIEWS, View, copied, ranges_over, view_of
from tgd.compiler.shard.pieces import home, size_in_bytes
from tgd.compiler.sizes import capacity
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

_SEEN_THROUGH = VIEWS | {Op.WINDOW, Op.MARK}
_ELEMENTWISE = ARITHMETIC | {Op.RESHAPE, Op.PERMUTE, Op.MARK}
_COPIES = 64  # a copy may take this share of a device's memory
_LITTLE = 1 / 4


def little_read(order: Sequence[UOp], wanted: Collection[UOp]) -> set[UOp]:
    """The nodes of which only a small part is needed, as in `logits[:, -1]`. Fusion computes just that part."""
    if not any(
        library_types(device.info.target)
        for device in {home(node) for node in order if node.op is Op.FOLD and node.device}
    ):
        return set()
    shares = defaultdict(float, dict.fromkeys(wanted, 1.0))
    for node in reversed(order):
        needed = min(shares[node], 1)
        for source in set(node.src):
            is_narrowing = node.op is Op.SLICE or (node.op is Op.GATHER and source is node.src[0])
            is_one_to_one = node.op in _ELEMENTWISE and capacity(source.shape) == capacity(node.shape)
            part = capacity(node.shape) / max(capacity(source.shape), 1)
            shares[source] += needed * part if is_narrowing or is_one_to_one else 1
    return {node for node, share in shares.items() if share < _LITTLE}


def for_library(node: UOp) -> UOp:
    if node.op is Op.CAST and node.dtype.is_half and (bare := _without_buffer(node.src[0], node.dtype)) is not None:
        return _stored(node.with_src((bare,)))  # the library rounds its sums itself
    if not _is_product(node) or not (types := library_types(home(node).info.target)):
        return node
    terms, axes = node.src[0], ranges_over(node.src[0].shape)
    narrow = [_narrowed(factor) for factor in terms.src]
    factors = narrow if narrow[0].dtype is narrow[1].dtype and narrow[0].dtype in types else terms.src
    real = [at for at, axis in enumerate(axes) if axis.op is Op.RANGE]
    result = view_of(node, axes, ())
    for pair in itertools.product(*(_forms(factor, axes, node.arg.axes) for factor in factors)):
        views = [result, *(view for _, view in pair)]
        if as_product([axes[at] for at in real], [[view.steps[at] for at in real] for view in views]):
            product = terms.with_src(tuple(factor.cast(node.dtype) for factor, _ in pair))
            return _stored(node.with_src((product,))) if product.shape == terms.shape else node
    return node


def _is_product(node: UOp) -> bool:
    is_sum = node.op is Op.FOLD and node.arg.op is Op.ADD and not node.arg.block and node.dtype is dtypes.float32
    return is_sum and node.src[0].op is Op.MUL and all(factor.device is not None for factor in node.src[0].src)


def _stored(node: UOp) -> UOp:
    return UOp(Op.CONTIGUOUS, node.dtype, (node,))


def _narrowed(factor: UOp) -> UOp:
    """The same views of what it was cast from, if that is a 16-bit float."""
    if factor.op in _SEEN_THROUGH:
        source = _narrowed(factor.src[0])
        return source if factor.op is Op.MARK else UOp(factor.op, source.dtype, (source,), factor.arg)
    return factor.src[0] if factor.op is Op.CAST and factor.src[0].dtype.is_half else factor


def _forms(factor: UOp, axes: Index, summed: tuple[int, ...]) -> Iterator[tuple[UOp, View]]:
    """As it lies, and as a copy, unless that would be large for the device, or of windows that overlap."""
    view = view_of(factor, axes, _SEEN_THROUGH)
    if view.base.op is not Op.PAD and _narrowed(view.base) is view.base:
        yield factor, view
    copy = copied(factor, view.steps, summed)
    if (
        capacity(copy.shape) <= capacity(view.base.shape)
        and size_in_bytes(copy) * _COPIES <= home(copy).info.memory_total
    ):
        yield copy, view_of(copy, axes, VIEWS)


def _without_buffer(node: UOp, dtype: DType) -> UOp | None:
    """A reshaped product that was set apart, as it would be otherwise, if its operands have this type."""
    if node.op is Op.RESHAPE or node.op is Op.MARK:
        return None if (bare := _without_buffer(node.src[0], dtype)) is None else node.with_src((bare,))
    if node.op is not Op.CONTIGUOUS or not _is_product(fold := node.src[0]):
        return None
    is_taken = dtype in library_types(home(fold).info.target)
    return fold if is_taken and all(_narrowed(factor).dtype is dtype for factor in fold.src[0].src) else None
