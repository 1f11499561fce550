"""Quantises a model's matrices once, a piece at a time, into a safetensors file in the user's cache."""

from __future__ import annotations

import hashlib
import json
import math
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from tgd.client.files import read_metadata
from tgd.models.formats import BLOCK, FORMATS, Array, pack
from tgd.runtime import dtypes, settings
from tgd.runtime.dtypes import DType

_VERSION = "1"
_PIECE = 1 << 20  # weights
_FLOATS = {"BF16": dtypes.bfloat16, "F16": dtypes.float16, "F32": dtypes.float32}


class _Matrix(NamedTuple):
    name: str
    path: Path
    offset: int
    dtype: DType
    outputs: int
    inputs: int
    is_transposed: bool  # stored as (inputs, outputs)


def quantized(shards: list[Path], format: str, inputs_axis: Callable[[str], int | None]) -> Path:
    """The file with `NAME.scales` and `NAME.codes` for each matrix of these files whose rows are whole blocks.

    `inputs_axis` tells from a matrix's name which way it is stored, or gives None to leave it out.
    """
    shards = [shard.resolve() for shard in shards]
    name = hashlib.sha256(b"\0".join(map(bytes, shards))).hexdigest()[:24]
    path = settings.cache() / "quantized" / f"{name}-{format}.safetensors"
    stamps = [(str(shard), shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shards]
    metadata = {"tgd_quantized": _VERSION, "format": format, "source": json.dumps(stamps)}
    try:
        if read_metadata(path) == metadata:
            return path
    except (safetensors.SafetensorError, OSError):
        pass  # it is absent or damaged
    matrices = [matrix for shard in shards for matrix in _matrices(shard, inputs_axis)]
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            _write(file, matrices, format, metadata)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. TGD_HOME moves that folder") from None
    finally:
        if draft.exists():
            draft.unlink()
    return path


def _matrices(shard: Path, inputs_axis: Callable[[str], int | None]) -> Iterator[_Matrix]:
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        shape, axis = entry["shape"], inputs_axis(name)
        if (
            len(shape) == 2
            and entry["dtype"] in _FLOATS
            and axis is not None
            and all(shape)
            and not shape[axis] % BLOCK
        ):
            offset, dtype = start + entry["data_offsets"][0], _FLOATS[entry["dtype"]]
            yield _Matrix(name, shard, offset, dtype, shape[1 - axis], shape[axis], axis == 0)


def _write(file: BinaryIO, matrices: list[_Matrix], format: str, metadata: dict[str, str]) -> None:
    code_type, count = FORMATS[format]
    fields = {"scales": ("F16", 2, 1), "codes": ("I8" if code_type is dtypes.int8 else "U8", 1, count)}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for matrix in matrices:
        for field, (kind, itemsize, width) in fields.items():
            shape = [matrix.outputs, matrix.inputs // BLOCK, width]
            begin, end = end, end + math.prod(shape) * itemsize
            header[f"{matrix.name}.{field}"] = {"dtype": kind, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    file.write(len(text).to_bytes(8, "little") + text)
    start = file.tell()
    for matrix in matrices:
        places = [start + header[f"{matrix.name}.{field}"]["data_offsets"][0] for field in fields]
        for rows in _pieces(matrix):
            for at, part in enumerate(pack(rows, format)):
                file.seek(places[at])
                places[at] += file.write(part.tobytes())


def _pieces(matrix: _Matrix) -> Iterator[Array]:
    def read(first: int, count: int) -> Array:
        size = matrix.dtype.itemsize
        return np.fromfile(matrix.path, np.uint8, count * size, offset=matrix.offset + first * size).view(matrix.dtype)

    outputs, inputs, step = matrix.outputs, matrix.inputs, max(1, _PIECE // matrix.inputs)
    whole = read(0, inputs * outputs).reshape(inputs, outputs).T if matrix.is_transposed else None
    for row in range(0, outputs, step):
        count = min(step, outputs - row)
        yield read(row * inputs, count * inputs).reshape(count, inputs) if whole is None else whole[row : row + count]
