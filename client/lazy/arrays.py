"""Arrays and lists, as people hold them, to buffers and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from tgd.client.cluster import Device
from tgd.client.lazy.dlpack import from_dlpack
from tgd.client.lazy.replicas import read_any
from tgd.client.lazy.values import buffers_of, stored
from tgd.compiler.ir.uop import Shape, UOp
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.pieces import part_shapes
from tgd.compiler.sizes import is_static, span, upper
from tgd.runtime import dtypes
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import DType, as_dtype

_PIECE = 16 << 20


def as_array(data: Any, dtype: DType | None) -> npt.NDArray[Any]:
    """Python's floats become float32 and its ints int32. Arrays keep their type, and are not copied."""
    if isinstance(data, bytes | bytearray):
        return np.frombuffer(data, (dtype or dtypes.uint8).dtype)
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        return from_dlpack(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"cannot make a tensor of lists that differ in length: {error}") from None
    first = data
    while isinstance(first, list | tuple | range) and first:
        first = first[0]
    if type(first) not in (bool, int, float, list, tuple, range):
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"cannot make a tensor of {array.dtype} values: it takes bools, floats and ints of 64 bits")
    dtype = dtype or {"b": dtypes.bool, "f": dtypes.float32}.get(array.dtype.kind, dtypes.int32)
    try:
        with np.errstate(over="ignore"):
            return np.array(data, dtype.dtype) if dtype.is_integer else array.astype(dtype.dtype)
    except OverflowError as error:
        raise ValueError(f"{error}: pass a wider dtype") from None


def upload(array: npt.NDArray[Any], dtype: DType | None, device: Device) -> UOp:
    dtype = dtype or as_dtype(array.dtype)
    if array.dtype.kind in "cOSUMm":
        raise TypeError(f"cannot make a tensor of {array.dtype} values")
    buffer = device.alloc(array.size * dtype.itemsize)
    buffer.check_fits()
    # Rearranged or converted a few rows at a time, so that a large or mapped array is never copied whole.
    rows = np.atleast_1d(array)
    if array.size:
        row_bytes = buffer.size // len(rows)
        step = len(rows) if array.flags.c_contiguous and array.dtype == dtype.dtype else max(1, _PIECE // row_bytes)
        for start in range(0, len(rows), step):
            with np.errstate(over="ignore", invalid="ignore"):
                piece = np.ascontiguousarray(rows[start : start + step], dtype.dtype)
            buffer.view(start * row_bytes, piece.nbytes).write(piece)
    return stored((buffer,), array.shape, dtype, device)


def download(node: UOp) -> npt.NDArray[Any]:
    """The value of a node that is computed."""
    storage = storage_of(node)
    buffers, split = buffers_of(storage), storage.arg.split
    if split is None:
        return read_any(buffers, lambda buffer: _read(buffer, node.shape, node.dtype))
    parts = [_read(b, shape, node.dtype) for b, shape in zip(buffers, part_shapes(storage.shape, split, len(buffers)))]
    whole: npt.NDArray[Any] = np.concatenate(parts, split.axis)
    return whole.reshape(tuple(map(int, node.shape)))


def _read(buffer: Buffer, shape: Shape, dtype: DType) -> npt.NDArray[Any]:
    array = np.empty(tuple(map(upper, shape)), dtype.dtype)
    if is_static(shape):
        buffer.read_into(array)
        return array
    buffer.read_into(array if buffer._prefetched else array.reshape(-1)[: int(span(shape))])
    return array[tuple(slice(int(size)) for size in shape)].copy()
