"""Operators that make, convert, rearrange and join tensors. On the device, PyTorch makes the views by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tgd.client.tensor import Tensor
from tgd.compiler.ir.arguments import StridedSlice
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Size, UOp
from tgd.compiler.sizes import lower, tidy, upper
from tgd.runtime import dtypes
from tgd.torch.lazy.templates import Context
from tgd.torch.lazy.types import Unsupported
from tgd.torch.operators.table import lowers

lowers("view.default _unsafe_view squeeze unsqueeze expand alias detach clone lift_fresh lift_fresh_copy")(
    lambda _, x, *shape, **options: x
)
lowers("zeros zeros_like new_zeros zero _efficientzerotensor")(lambda *_, **options: 0)
lowers("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")(lambda *_, **options: 0)
lowers("ones ones_like new_ones")(lambda *_, **options: 1)
lowers("full.default full_like new_full fill scalar_tensor", takes_slots=True)(lambda _, *args: args[-1])
lowers("permute")(lambda _, x, order: x.permute(order))
lowers("t")(lambda _, x: x.T)
lowers("transpose")(lambda _, x, first, second: x.transpose(first, second))
lowers("diagonal")(lambda _, x, offset, first, second: x.diagonal(offset, first, second))
lowers("unfold")(lambda _, x, axis, size, step: x.unfold(axis, size, step))
lowers("flip")(lambda _, x, axes: x.flip(axes) if x.ndim else x)
lowers("repeat")(lambda _, x, counts: x.repeat(counts))
lowers("view.dtype")(lambda context, x, _: x.bitcast(context.dtype))


@lowers("_to_copy")
def _convert(context: Context, x: Tensor) -> Tensor:
    """It travels in the smaller of the two types."""
    return (x.cast(context.dtype) if context.dtype.itemsize < x.dtype.itemsize else x).to(context.device)


@lowers("copy.default")
def _copy(context: Context, old: Tensor, new: Tensor, non_blocking: bool) -> Tensor:
    return _convert(context, new)


@lowers("arange")
def _arange(context: Context, *bounds: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    is_whole = not any(isinstance(number, float) for number in (start, step)) or not context.dtype.is_float
    exact = dtypes.int64 if is_whole else dtypes.float64 if context.device.info.has_float64 else dtypes.float32
    counts = Tensor._iota(context.shape[0], context.device).cast(exact)
    return counts * context.tensor(step, exact) + context.tensor(start, exact)


def _start(index: Size | None, size: Size) -> Size:
    """Where a slice that is not empty starts."""
    if index is None or lower(index) >= 0:
        return 0 if index is None else index
    if upper(index) >= 0:
        raise Unsupported("an index whose sign varies")
    start = tidy(size + index)
    return start if lower(start) >= 0 else tidy(start.maximum(0)) if isinstance(start, UOp) else 0


def _region(x: Tensor, axis: int, start: Size | None, size: Size, step: int = 1) -> StridedSlice:
    return x._range_along(axis := x._axis(axis), _start(start, x.shape[axis]), size, step)


@lowers("slice.Tensor")
def _slice(context: Context, x: Tensor, axis: int, start: Size | None, stop: Any, step: int) -> Tensor:
    return x._slice(_region(x, axis, start, context.shape[axis], step))


@lowers("select.int")
def _select(context: Context, x: Tensor, axis: int, index: Size) -> Tensor:
    return x._slice(_region(x, axis, index, 1))


@lowers("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(context: Context, x: Tensor, sizes: Any, axis: int) -> list[Tensor]:
    parts: list[Tensor] = []
    start: Size = 0
    for spec in filter(None, context.results):
        parts.append(x._slice(_region(x, axis, start, spec.shape[axis])))
        start = tidy(start + spec.shape[axis])
    return parts


@lowers("unbind.int")
def _unbind(context: Context, x: Tensor, axis: int) -> list[Tensor]:
    return [x._slice(_region(x, axis, index, 1)) for index in range(len(context.results))]


@lowers("slice_backward")
def _unslice(context: Context, part: Tensor, shape: Any, axis: int, start: Size | None, stop: Any, step: int) -> Any:
    if 0 in part.shape:
        return 0
    region = part._range_along(axis := part._axis(axis), _start(start, context.shape[axis]), context.shape[axis], step)
    return part._apply(Op.PAD, region)


@lowers("select_backward")
def _unselect(context: Context, part: Tensor, shape: Any, axis: int, index: Size) -> Any:
    return _unslice(context, part.unsqueeze(axis), shape, axis, index, None, 1)


@lowers("slice_scatter")
def _set_slice(context: Context, x: Tensor, part: Tensor, axis: int, start: Size | None, stop: Any, step: int) -> Any:
    if 0 in part.shape or part.shape == x.shape:
        return x if 0 in part.shape else part
    return x._apply(Op.UPDATE, _region(x, axis, start, part.shape[axis], step), part.cast(x.dtype)._node)


@lowers("select_scatter")
def _set_selection(context: Context, x: Tensor, part: Tensor, axis: int, index: Size) -> Any:
    return _set_slice(context, x, part.unsqueeze(axis), axis, index, None, 1)


@lowers("cat")
def _cat(context: Context, parts: Sequence[Tensor], axis: int) -> Tensor:
    return Tensor.cat(*(part.cast(context.dtype) for part in parts if 0 not in part.shape), dim=axis)


@lowers("stack")
def _stack(context: Context, parts: Sequence[Tensor], axis: int) -> Tensor:
    return _cat(context, [part.unsqueeze(axis) for part in parts], axis)


@lowers("constant_pad_nd")
def _pad(context: Context, x: Tensor, padding: Sequence[Size], value: Any) -> Any:
    return value if 0 in x.shape else x.pad(padding, value=x.dtype.convert(value)) if padding else x
