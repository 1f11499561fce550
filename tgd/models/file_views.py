"""Rearranges tensors that are still in their files, and leaves them there.

Their bytes are put in order a piece at a time, by whoever reads them for their devices. A tensor that is on a
device already is rearranged by that device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tgd.client.lazy.values import is_unsent, split_of, stored
from tgd.client.tensor import Tensor
from tgd.compiler.schedule.structure import storage_of
from tgd.models.formats import Array
from tgd.runtime.dtypes import DType
from tgd.runtime.files.views import Extent, Picked, Readable, Stacked


def pick(tensor: Tensor, axis: int, indices: range | Array) -> Tensor:
    """Those along an axis: a run of them, or any order that keeps neighbours near each other."""
    axis, shape = axis % tensor.ndim, tuple(map(int, tensor.shape))
    if isinstance(indices, range) and indices == range(shape[axis]):
        return tensor
    if not (extent := extent_of(tensor)) or not (extent.size and len(indices)):
        key = slice(indices.start, indices.stop, indices.step) if isinstance(indices, range) else indices.tolist()
        return tensor[(slice(None),) * axis + (key,)]
    unit = math.prod(shape[axis + 1 :]) * tensor.dtype.itemsize
    file = Picked(extent, shape[axis], unit, np.asarray(indices))
    return in_file(file, 0, (*shape[:axis], len(indices), *shape[axis + 1 :]), tensor.dtype, tensor)


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Along a new first axis."""
    extents, first = [extent for tensor in tensors if (extent := extent_of(tensor))], tensors[0]
    if len(extents) < len(tensors) or any((each.shape, each.dtype) != (first.shape, first.dtype) for each in tensors):
        return Tensor.stack(*tensors)
    return in_file(Stacked(extents, extents[0].size), 0, (len(tensors), *map(int, first.shape)), first.dtype, first)


def reinterpreted(tensor: Tensor, dtype: DType) -> Tensor:
    """As `bitcast`."""
    if not (extent := extent_of(tensor)):
        return tensor.bitcast(dtype)
    *outer, last = map(int, tensor.shape)
    return in_file(extent.file, extent.offset, (*outer, last * tensor.dtype.itemsize // dtype.itemsize), dtype, tensor)


def extent_of(tensor: Tensor) -> Extent | None:
    """Where its bytes are, if it is still in a file."""
    node = storage_of(tensor._node)
    return node.arg.storage if is_unsent(node) and not split_of(node) else None


def in_file(file: Readable, offset: int, shape: tuple[int, ...], dtype: DType, source: Tensor) -> Tensor:
    """A tensor whose bytes will be read from there, for the device of `source`."""
    return Tensor(stored(Extent(file, offset, math.prod(shape) * dtype.itemsize), shape, dtype, source.device))
