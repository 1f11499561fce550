"""Reads a model's file, and the tensors in it or beside it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tgd.client.files import refuse_pickle
from tgd.onnx.values import SMALL, Array, Weight, element_type
from tgd.runtime.dtypes import DType
from tgd.runtime.errors import FormatError


class Source:
    """Where a model came from. One that was made in memory has no folder, and so no external data."""

    def __init__(self, path: Path | None) -> None:
        self.path = path and path.absolute()
        self.name = str(path or "the model")

    def damaged(self, reason: object) -> FormatError:
        return FormatError(f"{self.name} is damaged, or not an ONNX model: {reason}")

    def read_model(self) -> onnx.ModelProto:
        assert self.path
        try:
            return onnx.load_model_from_string(self.path.read_bytes())
        except DecodeError:
            refuse_pickle(self.path)
            raise self.damaged("it cannot be parsed") from None

    def read_tensor(self, tensor: onnx.TensorProto) -> Array | Weight:
        """A small tensor is read now. Of a large one, only the size is checked."""
        shape, dtype = tuple(tensor.dims), element_type(tensor.data_type)
        if min(shape, default=0) < 0:
            raise self.damaged(f"tensor {tensor.name!r} has the shape {list(shape)}")
        is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
        read = (self._external if is_external else self._embedded)(tensor, shape, dtype)
        return read() if math.prod(shape) <= SMALL else Weight(shape, dtype, read)

    def _embedded(self, tensor: onnx.TensorProto, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        numbers = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
        if (len(tensor.raw_data) / dtype.itemsize if tensor.HasField("raw_data") else len(numbers)) != math.prod(shape):
            raise self.damaged(f"the data of tensor {tensor.name!r} is not {dtype}{list(shape)}")
        return functools.partial(onnx.numpy_helper.to_array, tensor)

    def _external(self, tensor: onnx.TensorProto, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, size = entries.get("location", ""), math.prod(shape) * dtype.itemsize
        keeps = f"{self.name} keeps tensor {tensor.name!r} in {location!r}"
        path = self._locate(location, keeps)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        except ValueError:
            offset = length = -1
        if offset < 0 or length != size:
            raise self.damaged(f"the external data of tensor {tensor.name!r} is not {dtype}{list(shape)}")
        if offset + size > (stamp := _stamp(path))[0]:
            raise FormatError(f"{keeps}, which is cut short: it has {stamp[0]} bytes, not {offset + size} or more")

        def read() -> Array:
            data = np.fromfile(path, np.uint8, size, offset=offset)
            if _stamp(path) != stamp:
                raise FormatError(f"{keeps}, which was changed after it was opened: load the model again")
            return data.view(dtype.dtype).reshape(shape)

        return read

    def _locate(self, location: str, keeps: str) -> Path:
        if self.path is None:
            raise FormatError(f"{keeps}, and has no folder: load it by its path")
        outside = FormatError(f"{keeps}, which is outside the model's folder")
        if not isinstance(location, str) or "\0" in location:
            raise self.damaged(f"{location!r} is not a file's name")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise outside
        if not (path := self.path.parent / location).is_file():
            raise FormatError(f"{keeps}, which is missing")
        path, folder = path.resolve(), self.path.parent.resolve()
        # A model and its data may both be links, into one other folder.
        if path.parent != self.path.resolve().parent and not any(map(path.is_relative_to, (folder, *_blobs(folder)))):
            raise outside
        return path


def _blobs(folder: Path) -> list[Path]:
    """If the folder is in a snapshot of Hugging Face's cache, where its links lead: the repository's files, and those
    that the whole cache shares. A model can be among the one and its data among the other."""
    repositories = (above.parent for above in folder.parents if above.name == "snapshots" and "--" in above.parent.name)
    return [(owner / "blobs").resolve() for repository in repositories for owner in (repository, repository.parent)]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
