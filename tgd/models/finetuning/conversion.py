"""`dtype=`: gives a model's weights another type while they are still in their files."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from tgd.client.tensor import Tensor
from tgd.models.families import Family
from tgd.models.file_views import extent_of, in_file, pick
from tgd.models.formats import Array
from tgd.models.matrices import Matrix, Packed
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, DTypeLike, as_dtype
from tgd.runtime.files.views import Extent

_FLOATS = dtypes.float32, dtypes.float16, dtypes.bfloat16


def float_type(dtype: DTypeLike | None) -> DType | None:
    """One that a model's weights can have."""
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if (found := as_dtype(dtype)) in _FLOATS:
            return found
    raise ValueError(f'dtype is "float32", "float16" or "bfloat16", not {dtype!r}')


def convert(weights: dict[str, Matrix], dtype: DType, family: Family, unpacks: bool) -> None:
    """All that are floats, and with `unpacks` those in blocks too."""
    for name, weight in weights.items():
        if isinstance(weight, Tensor):
            weights[name] = converted(weight, dtype, name) if weight.dtype.is_float else weight
        elif unpacks:
            is_transposed = family.inputs_axis(name) == 0
            shape = tuple(map(int, weight.shape[::-1] if is_transposed else weight.shape))
            weights[name] = in_file(_Unpacked(weight, dtype, name, is_transposed), 0, shape, dtype, weight.codes)


def converted(tensor: Tensor, dtype: DType, name: str) -> Tensor:
    """As `cast`. One that is in a file stays there, so that a device needs room only for the new type."""
    if tensor.dtype is dtype:
        return tensor
    if not (extent := extent_of(tensor)):
        return tensor.cast(dtype)
    return in_file(_Converted(extent, tensor.dtype, dtype, name), 0, tuple(map(int, tensor.shape)), dtype, tensor)


def rounded(values: Array, dtype: DType, name: str) -> Array:
    """Those of the weight of this name, in that type."""
    if values.dtype == dtype.dtype:
        return values
    try:
        with np.errstate(over="raise"):
            return values.astype(np.float32, copy=False).astype(dtype.dtype, copy=False)
    except FloatingPointError:
        raise ValueError(f"{name} has values too large for {dtype.name}: use bfloat16 or float32") from None


@dataclass(frozen=True, eq=False)
class _Converted:
    source: Extent
    old: DType
    new: DType
    name: str

    def read(self, offset: int, size: int) -> bytes:
        start, count = (number // self.new.itemsize * self.old.itemsize for number in (offset, size))
        data = np.frombuffer(self.source.read(start, count), np.uint8)
        return rounded(data.view(self.old.dtype), self.new, self.name).tobytes()


@dataclass(frozen=True, eq=False)
class _Unpacked:
    """The floats of a packed matrix. A device unpacks a few rows at a time, so it never holds both forms whole."""

    packed: Packed
    dtype: DType
    name: str
    is_transposed: bool

    def read(self, offset: int, size: int) -> bytes:
        if self.is_transposed:
            start, floats = 0, self._rows(None).T
        else:
            row = int(self.packed.shape[-1]) * self.dtype.itemsize
            start, floats = offset - offset % row, self._rows(range(offset // row, -(-(offset + size) // row)))
        return floats.tobytes()[offset - start :][:size]

    def _rows(self, rows: range | None) -> Array:
        every = self.packed.map(lambda part: part.flatten(0, -3))
        # These are new tensors also where they have all rows, so the device keeps nothing of them.
        chosen = every.map(lambda part: pick(part, 0, np.asarray(rows or range(len(part)))))
        return rounded(chosen.unpack().numpy(), self.dtype, self.name)
