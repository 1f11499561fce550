"""Tensors in safetensors files. Their bytes stream between the file and a device, a piece at a time."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from tgd.client.cluster import Device
from tgd.client.lazy.plans import lock_of
from tgd.client.lazy.replicas import read_any, survivor_of
from tgd.client.lazy.tracing import forbid_in_capture
from tgd.client.lazy.values import buffers_of, is_computed, is_unsent, split_of, stored
from tgd.client.tensor import Tensor
from tgd.client.tensor.base import pick_device
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.sizes import is_static
from tgd.runtime import dtypes
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import DType
from tgd.runtime.errors import Error, FormatError
from tgd.runtime.files.atomic import draft_of
from tgd.runtime.files.views import Extent, OpenFile

_PIECE = 8 << 20
_TYPES = {
    "BOOL": dtypes.bool,
    "BF16": dtypes.bfloat16,
    **{f"F{8 * t.itemsize}": t for t in (dtypes.float16, dtypes.float32, dtypes.float64)},
    **{f"I{8 * size}": t for size, t in dtypes.SIGNED.items()},
    **{f"U{8 * size}": t for size, t in dtypes.UNSIGNED.items()},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def load(path: str | os.PathLike[str], device: Device | None = None) -> dict[str, Tensor]:
    """The tensors of a safetensors file, or of all the shards that an `.index.json` lists.

    Each stays in the file until it is first needed, and `to` or `shard` before then sends it straight to its devices.
    """
    path = Path(path)
    if path.name.endswith(".index.json"):
        return _load_shards(path, device)
    file = OpenFile(path)
    try:
        with safetensors.safe_open(path, "numpy"):
            pass  # it checks the header against the file, but does not tell where each tensor lies
    except (safetensors.SafetensorError, OSError) as error:
        refuse_pickle(path)
        raise FormatError(f"{path} is damaged, or not a safetensors file: {error}") from None
    start = 8 + int.from_bytes(file.read(0, 8), "little")
    header = json.loads(file.read(8, start - 8))
    header.pop("__metadata__", None)
    home = pick_device(device)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise FormatError(f"{path} holds {name!r} as {entry['dtype']}, a type that tgd does not have")
        begin, end = entry["data_offsets"]
        extent = Extent(file, start + begin, end - begin)
        tensors[name] = Tensor(stored(extent, tuple(entry["shape"]), _TYPES[entry["dtype"]], home))
    return tensors


def refuse_pickle(path: Path) -> None:
    """For a file that is not what was wanted: says so if `torch.save` wrote it, as a zip file or a bare pickle."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(512)
        is_torch = path.suffix in (".pt", ".pth", ".bin", ".ckpt") or b"/data.pkl" in start
        if is_torch and start.startswith((b"PK\x03\x04", b"\x80")):
            raise FormatError(
                f"{path} is a PyTorch pickle, which tgd does not read. In PyTorch, write tensors with "
                "safetensors.torch.save_file, a language model with save_pretrained, or others with torch.onnx.export"
            ) from None


def read_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Of a file that `load` has accepted."""
    with safetensors.safe_open(path, "numpy") as file:
        return dict(file.metadata() or {})


def _load_shards(index: Path, device: Device | None) -> dict[str, Tensor]:
    try:
        homes: dict[str, str] = dict(json.loads(index.read_bytes())["weight_map"])
        shards = {name: index.with_name(name) for name in homes.values()}
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"{index} is damaged, or not an index of safetensors files in its folder: {error}") from None
    if missing := [name for name, path in shards.items() if not path.is_file() or name.endswith(".index.json")]:
        raise FormatError(f"{index} lists the shard {missing[0]}, which is missing")
    loaded = {name: load(path, device) for name, path in shards.items()}
    if lost := [name for name, shard in homes.items() if name not in loaded[shard]]:
        raise FormatError(f"{shards[homes[lost[0]]]} lacks {lost[0]!r}, which {index.name} says that it holds")
    return {name: loaded[shard][name] for name, shard in homes.items()}


def save(
    tensors: Mapping[str, Tensor], path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a safetensors file. It takes the place of an earlier one only once it is whole and on the disk."""
    forbid_in_capture("saves tensors")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__" or not isinstance(tensor, Tensor):
            raise TypeError(f"save takes a dict from names to tensors, and got {name!r}: {type(tensor).__name__}")
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise TypeError("metadata is a dict from str to str")
    tensors = _as_of_now(tensors)
    header, places = header_of(
        [Entry(name, t.dtype, tuple(map(int, t.shape))) for name, t in tensors.items()], metadata
    )
    with draft_of(Path(path).resolve()) as file:
        file.write(header)
        try:
            if tensors:
                Tensor.realize(*tensors.values())
        except Error:
            if not any(survivor_of(tensor._node) for tensor in tensors.values()):
                raise
        for name in places:
            file.writelines(_pieces(tensors[name]))


def _pieces(tensor: Tensor) -> Iterator[bytes | bytearray]:
    node = storage_of(tensor._node)
    if not (is_computed(node) and is_static(tensor.shape)) or is_unsent(node) or split_of(node):
        yield tensor.numpy().tobytes()
        return
    replicas = buffers_of(node)
    size = replicas[0].size
    for start in range(0, size, _PIECE):
        yield read_any([replica.view(start, min(_PIECE, size - start)) for replica in replicas], Buffer.read)


def _as_of_now(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Their values at one moment, which the steps of another thread leave alone."""
    if not tensors:
        return {}
    with lock_of(next(iter(tensors.values()))._node):
        return {name: tensor.clone() for name, tensor in tensors.items()}


class Entry(NamedTuple):
    """A tensor, as a safetensors file's header has it."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def header_of(entries: Iterable[Entry], metadata: Mapping[str, str] | None) -> tuple[bytes, dict[str, int]]:
    """The start of a safetensors file, and where in the file each tensor begins, in their order there."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    starts, end = {}, 0
    # The widest types go first, which keeps every tensor aligned.
    for entry in sorted(entries, key=lambda entry: -entry.dtype.itemsize):
        starts[entry.name], end = end, end + entry.size
        offsets = [starts[entry.name], end]
        header[entry.name] = {"dtype": _NAMES[entry.dtype], "shape": list(entry.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}
