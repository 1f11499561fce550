"""Quantises a model's matrices once, a piece at a time, into a safetensors file in the user's cache.

The file's checksum is kept apart from it. A file that has none, or another, is compared with the model itself.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3

from tgd.models.formats import BLOCK, FLOAT_TYPES, FORMATS, Array, pack
from tgd.models.progress import Report, silent
from tgd.models.stored_weights import StoredTensor, stored_in
from tgd.runtime import dtypes, settings
from tgd.runtime.errors import CacheError
from tgd.runtime.files.disk_cache import DiskCache

_VERSION = "1"
_PIECE = 1 << 20  # weights, or bytes of a file
_CHECKSUM_BYTES = 4 << 20
_CHECKING = "checking the quantised weights"

_Part: TypeAlias = tuple[int, bytes]  # a place in the file, and what belongs there


class _Matrix(NamedTuple):
    stored: StoredTensor
    outputs: int
    inputs: int
    is_transposed: bool  # stored as (inputs, outputs)


def quantized(
    shards: list[Path], format: str, inputs_axis: Callable[[str], int | None], report: Report = silent
) -> Path:
    """The file with `NAME.scales` and `NAME.codes` for each matrix of these files whose rows are whole blocks.

    `inputs_axis` tells from a matrix's name which way it is stored, or gives None to leave it out.
    """
    shards = [shard.resolve() for shard in shards]
    name = hashlib.sha256(b"\0".join(map(bytes, shards))).hexdigest()[:24]
    path = settings.cache() / "quantized" / f"{name}-{format}.safetensors"
    stamps = [(str(shard), shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shards]
    metadata = {"tgd_quantized": _VERSION, "format": format, "source": json.dumps(stamps)}
    checksums, key = DiskCache(settings.cache() / "checksums-1", _CHECKSUM_BYTES), json.dumps(metadata)
    matrices = list(_matrices(shards, inputs_axis))
    is_right = False
    with contextlib.suppress(OSError):  # it is absent, or cannot be read
        if (known := checksums.get(key)) and known == _checksum(path, report):
            return path
        is_right = not known and _holds(path, _contents(matrices, format, metadata, report, _CHECKING))
    if not is_right:
        _write(path, _contents(matrices, format, metadata, report, "quantising"))
    try:
        checksums.put(key, _checksum(path, report))
    except CacheError as error:
        warnings.warn(f"{error}. Quantised weights will be slow to check in each run", stacklevel=1)
    return path


def _checksum(path: Path, report: Report) -> bytes:
    hasher, size = blake3(), path.stat().st_size
    with path.open("rb") as file:
        while piece := file.read(_PIECE):
            hasher.update(piece)
            report(_CHECKING, file.tell(), size)
    return hasher.digest()


def _holds(path: Path, parts: Iterable[_Part]) -> bool:
    """Whether the file has these parts, and nothing after them."""
    with path.open("rb") as file:
        for place, data in parts:
            file.seek(place)
            if file.read(len(data)) != data:
                return False
        return not file.read(1)


def _write(path: Path, parts: Iterable[_Part]) -> None:
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            for place, data in parts:
                file.seek(place)
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. TGD_HOME moves that folder") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _matrices(shards: list[Path], inputs_axis: Callable[[str], int | None]) -> Iterator[_Matrix]:
    for stored in stored_in(shards):
        shape, axis = stored.shape, inputs_axis(stored.name)
        if len(shape) == 3 and axis == 1:  # a stack of experts, whose rows follow each other
            shape = [shape[0] * shape[1], shape[2]]
        is_matrix = len(shape) == 2 and all(shape) and stored.dtype in FLOAT_TYPES
        if is_matrix and axis is not None and not shape[axis] % BLOCK:
            yield _Matrix(stored, shape[1 - axis], shape[axis], axis == 0)


def _contents(
    matrices: list[_Matrix], format: str, metadata: dict[str, str], report: Report, what: str
) -> Iterator[_Part]:
    """The last part is the file's end."""
    code_type, count = FORMATS[format]
    fields = {"scales": ("F16", 2, 1), "codes": ("I8" if code_type is dtypes.int8 else "U8", 1, count)}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = done = 0
    for matrix in matrices:
        for field, (kind, itemsize, width) in fields.items():
            outer = [matrix.outputs] if matrix.is_transposed else matrix.stored.shape[:-1]
            shape = [*outer, matrix.inputs // BLOCK, width]
            begin, end = end, end + math.prod(shape) * itemsize
            header[f"{matrix.stored.name}.{field}"] = {"dtype": kind, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    yield 0, len(text).to_bytes(8, "little") + text
    for matrix in matrices:
        places = [8 + len(text) + header[f"{matrix.stored.name}.{field}"]["data_offsets"][0] for field in fields]
        for rows in _pieces(matrix):
            for at, part in enumerate(pack(rows, format)):
                yield places[at], part.tobytes()
                places[at] += part.nbytes
                done += part.nbytes
            report(what, done, end)


def _pieces(matrix: _Matrix) -> Iterator[Array]:
    dtype = FLOAT_TYPES[matrix.stored.dtype]

    def read(first: int, count: int) -> Array:
        return np.frombuffer(matrix.stored.read(first * dtype.itemsize, count * dtype.itemsize), np.uint8).view(dtype)

    outputs, inputs, step = matrix.outputs, matrix.inputs, max(1, _PIECE // matrix.inputs)
    whole = read(0, inputs * outputs).reshape(inputs, outputs).T if matrix.is_transposed else None
    for row in range(0, outputs, step):
        count = min(step, outputs - row)
        yield read(row * inputs, count * inputs).reshape(count, inputs) if whole is None else whole[row : row + count]
