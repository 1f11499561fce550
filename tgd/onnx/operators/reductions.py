"""Reductions, scans and rankings."""

from __future__ import annotations

import math
from collections.abc import Callable

from tgd.client.tensor import Tensor
from tgd.onnx.operators.elementwise import widened
from tgd.onnx.operators.indexing import positions
from tgd.onnx.operators.registry import Call, Ints, operator
from tgd.onnx.operators.shapes import flatten
from tgd.onnx.values import shape_of


def _extreme(x: Tensor, axes: Ints, is_max: bool) -> Tensor:
    """Over no elements, it is the value that any other would beat."""
    if math.prod(shape_of(x)[axis] for axis in axes):
        return x.max(axes, keepdim=True) if is_max else x.min(axes, keepdim=True)
    return x.sum(axes, keepdim=True).full_like(x.dtype.min if is_max else x.dtype.max, dtype=x.dtype)


def _mean(x: Tensor, axes: Ints) -> Tensor:
    if x.dtype.is_float:
        return x.mean(axes, keepdim=True)
    return x.sum(axes, keepdim=True).idiv(math.prod(shape_of(x)[axis] for axis in axes))


def _log_of_powers(x: Tensor, axes: Ints) -> tuple[Tensor, Tensor]:
    """The peak, and log(sum(exp(x))) less that. The peak's own 1 is kept out of the sum, whose rest it would swamp."""
    peak = _extreme(x, axes, is_max=True)
    peak = peak.isinf().where(0, peak)
    is_peak = x.eq(peak)
    rest, ties = is_peak.where(0, (x - peak).exp()).sum(axes, keepdim=True), is_peak.sum(axes, True, x.dtype) - 1
    return peak, (rest + ties).log1p()


def _softmax(x: Tensor, axis: int) -> Tensor:
    """The standard defines it by these steps, each rounded to the input's type."""
    powers = (x - _extreme(x, [axis], is_max=True)).exp()
    return powers / powers.sum(axis, keepdim=True)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    peak, excess = _log_of_powers(widened(x), [axis])
    return (widened(x) - peak - excess).cast(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Ints], Tensor]] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes, keepdim=True),
    "ReduceL2": lambda x, axes: x.square().sum(axes, keepdim=True).sqrt(),
    "ReduceLogSum": lambda x, axes: x.sum(axes, keepdim=True).log(),
    "ReduceLogSumExp": lambda x, axes: Tensor.add(*_log_of_powers(x if x.dtype.is_float else x.float(), axes)),
    "ReduceMax": lambda x, axes: _extreme(x, axes, is_max=True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: _extreme(x, axes, is_max=False),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdim=True),
    "ReduceSum": lambda x, axes: x.sum(axes, keepdim=True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, keepdim=True),
}


def _reduction(combine: Callable[[Tensor, Ints], Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        axes = axes or ([] if noop_with_empty_axes else list(range(x.ndim)))
        result = combine(widened(x), axes).cast(x.dtype)
        return result if keepdims else result.squeeze(axes)

    return reduce


def _position(find: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        found = find(x.flip(axis) if select_last_index else x, axis, bool(keepdims)).long()
        return int(x.shape[axis]) - 1 - found if select_last_index else found

    return position


def _scan(run: Callable[[Tensor, int], Tensor], neutral: int) -> Callable[..., Tensor]:
    def scan(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        rows = (x.flip(axis) if reverse else x).movedim(axis, -1)
        result = run(rows.pad((1, -1), value=neutral) if exclusive else rows, -1).cast(x.dtype).movedim(-1, axis)
        return result.flip(axis) if reverse else result

    return scan


def _along_rows(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, call: Call, axis: int | None = None) -> Tensor:
        if call.opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(call.tensor(flatten(x, axis=1 if axis is None else axis)), 1).reshape(x.shape)

    return apply


for _name, _combine in _REDUCTIONS.items():
    operator(_name)(_reduction(_combine))
operator("ArgMax")(_position(Tensor.argmax))
operator("ArgMin")(_position(Tensor.argmin))
operator("CumSum")(_scan(Tensor.cumsum, 0))
operator("CumProd")(_scan(Tensor.cumprod, 1))
operator("LogCumSumExp")(lambda x, *, axis=0: x.logcumsumexp(axis))
operator("Softmax")(_along_rows(_softmax))
operator("LogSoftmax")(_along_rows(_log_softmax))
operator("Hardmax")(_along_rows(lambda x, axis: positions(x, axis).eq(x.argmax(axis, keepdim=True)).cast(x.dtype)))


@operator("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    values, places = x.topk(k, axis, bool(largest))
    return values, places.long()
