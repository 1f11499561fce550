"""Keeps a large product out of fusion, on a device with a library for it: its operands and its result are stored.

An operand is used where it lies if the library can step through it, and is copied otherwise.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp, substitute
from tgd.compiler.kernel.matmuls import as_product, library_types
from tgd.compiler.schedule.factors import VIEWS, View, copied, ranges_over, view_of
from tgd.compiler.schedule.indexing import Index
from tgd.compiler.shard.pieces import home
from tgd.compiler.sizes import capacity
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

_SEEN_THROUGH = VIEWS | {Op.WINDOW, Op.MARK}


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
    """As it lies, and as a copy. Windows that overlap are not copied, which would take many times their memory."""
    view = view_of(factor, axes, _SEEN_THROUGH)
    yield substitute(factor, {view.base: _stored(view.base)}), view
    copy = copied(factor, view.steps, summed)
    if capacity(copy.shape) <= capacity(view.base.shape):
        yield copy, view_of(copy, axes, VIEWS)


def _without_buffer(node: UOp, dtype: DType) -> UOp | None:
    """A reshaped product that was set apart, as it would be otherwise, if its operands have this type."""
    if node.op is Op.RESHAPE or node.op is Op.MARK:
        return None if (bare := _without_buffer(node.src[0], dtype)) is None else node.with_src((bare,))
    if node.op is not Op.CONTIGUOUS or not _is_product(fold := node.src[0]):
        return None
    is_taken = dtype in library_types(home(fold).info.target)
    return fold if is_taken and all(_narrowed(factor).dtype is dtype for factor in fold.src[0].src) else None
