"""Operators that read and write at positions that a tensor holds.

Only the device sees such a position. One that is out of range touches no memory, and raises at the next read.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tgd.client.tensor import Tensor
from tgd.compiler.ir import derive
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, Size
from tgd.compiler.sizes import product
from tgd.runtime import dtypes
from tgd.torch.lazy.templates import Context
from tgd.torch.operators.table import lowers

Indices = Sequence[Tensor | None]


def checked(context: Context, name: str, index: Tensor, size: Size, may_count_back: bool = False) -> Tensor:
    index = index.cast(dtypes.int64)
    index = (index < 0).where(index + size, index) if may_count_back else index
    context.refuse_if((index < 0) | (index >= size), IndexError, f"{name}: an index is out of range for size {size}")
    return index


def _at_least_vector(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


class _Rows(NamedTuple):
    """A tensor with its indexed axes merged into one, and the positions along that."""

    table: Tensor
    axis: int
    positions: Tensor
    order: list[int]  # of the original axes
    shape: Shape  # in that order, before they were merged


def _rows(context: Context, x: Tensor, indices: Indices) -> _Rows:
    arrays = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, others = list(arrays), [axis for axis in range(x.ndim) if axis not in arrays]
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    shape = functools.reduce(derive.broadcast, (index.shape for index in arrays.values()))
    positions = context.tensor(0, dtypes.int64)
    for axis, index in arrays.items():
        positions = positions * x.shape[axis] + checked(context, "index", index, x.shape[axis], may_count_back=True)
    x = x.permute(order := [*others[:at], *axes, *others[at:]])
    return _Rows(x.flatten(at, at + len(axes) - 1), at, positions.expand(shape), order, x.shape)


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(context: Context, x: Tensor, indices: Indices) -> Tensor:
    rows = _rows(context, x, indices)
    return rows.table._take(rows.axis, rows.positions.flatten())


@lowers("index_put _unsafe_index_put _index_put_impl")
def _put(context: Context, x: Tensor, indices: Indices, values: Tensor, adds: bool, is_unsafe: bool = False) -> Tensor:
    table, axis, positions, order, shape = _rows(context, x, indices)
    before, count, after = table.shape[:axis], positions.numel(), table.shape[axis + 1 :]
    if count == 0:
        return x
    new = values.cast(x.dtype)._broadcast_for((*before, *positions.shape, *after)).reshape(*before, count, *after)
    table = table._scatter(axis, positions.reshape(count, *[1] * len(after)), new, Op.ADD if adds else None)
    return table.reshape(shape).permute([*map(order.index, range(x.ndim))])


@lowers("index_select.default")
def _select(context: Context, x: Tensor, axis: int, index: Tensor) -> Tensor:
    x = _at_least_vector(x)
    return x._take(x._axis(axis), checked(context, "index_select", index.flatten(), x.shape[axis]))


@lowers("embedding")
def _embedding(context: Context, table: Tensor, index: Tensor, *options: Any) -> Tensor:
    return table._take(0, checked(context, "embedding", index.flatten(), table.shape[0]))


@lowers("gather.default")
def _gather(context: Context, x: Tensor, axis: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    x = _at_least_vector(x)
    return x.gather(axis, checked(context, "gather", _at_least_vector(index), x.shape[axis]))


def _for_scatter(context: Context, x: Tensor, axis: int, index: Tensor, new: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, new = _at_least_vector(x), context.tensor(new, x.dtype)
    return x, checked(context, "scatter", _at_least_vector(index), x.shape[axis]), new


@lowers("scatter", takes_slots=True)
def _scatter(context: Context, x: Tensor, axis: int, index: Tensor, new: Any, *, reduce: str | None = None) -> Tensor:
    x, index, new = _for_scatter(context, x, axis, index, new)
    return x if 0 in index.shape else x.scatter(axis, index, new, reduce)


lowers("scatter_add")(functools.partial(_scatter, reduce="add"))


@lowers("scatter_reduce")
def _scatter_reduce(
    context: Context, x: Tensor, axis: int, index: Tensor, new: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    x, index, new = _for_scatter(context, x, axis, index, new)
    return x if 0 in index.shape else x.scatter_reduce(axis, index, new, reduce, include_self)


@lowers("index_reduce")
def _index_reduce(
    context: Context, x: Tensor, axis: int, index: Tensor, new: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    new = _at_least_vector(new)
    index = index.reshape(index.numel(), *[1] * (new.ndim - 1 - new._axis(axis))).expand(new.shape)
    return _scatter_reduce(context, x, axis, index, new, reduce, include_self=include_self)


@lowers("put")
def _put_flat(context: Context, x: Tensor, index: Tensor, new: Tensor, adds: bool) -> Tensor:
    return _put(context, x.flatten(), [index.flatten()], new.flatten(), adds)


@lowers("masked_scatter")
def _masked_scatter(context: Context, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.expand(context.shape).flatten()
    counts = mask.cumsum()
    context.refuse_if(counts[-1] > source.numel(), RuntimeError, "masked_scatter: the source has too few elements")
    return mask.where(source.flatten()._take(0, counts - 1), x.expand(context.shape).flatten())


@lowers("nonzero_static")
def _nonzero(context: Context, x: Tensor, *, size: int, fill_value: int) -> Any:
    return x.nonzero(size, fill_value) if x.numel() else fill_value


@lowers("searchsorted")
def _search(
    context: Context, rows: Tensor, values: Any, *, right: bool, side: str | None, sorter: Tensor | None, **options: Any
) -> Any:
    size = rows._static_size(rows.ndim - 1, "searchsorted")
    rows = rows if sorter is None else rows.gather(-1, sorter)
    values = values if isinstance(values, Tensor) else Tensor.full((), values, device=context.device)
    values = values.reshape(product(values.shape)) if rows.ndim == 1 else values
    found = values.zeros_like(dtype=dtypes.int64)
    for bit in reversed(range(size.bit_length())):
        further = found + (1 << bit)
        there = rows.gather(-1, further - 1)
        is_past = there > values if right or side == "right" else there >= values
        found = ((further <= size) & ~is_past).where(further, found).contiguous()
    return found
