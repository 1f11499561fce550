"""The header of one GGUF file: its keys and values, and where each of its tensors lies."""

from __future__ import annotations

import itertools
import math
import mmap
import struct
import warnings
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from tgd.models.formats import FLOAT_TYPES, WEIGHT_FORMATS
from tgd.runtime.errors import FormatError
from tgd.runtime.files.views import OpenFile

T = TypeVar("T")

MAGIC = b"GGUF"

# Real files have up to 20 MB of header, 2,000 tensors, and a million strings.
_MOST_BYTES, _MOST_ENTRIES, _MOST_ITEMS = 128 << 20, 1 << 16, 1 << 22
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
    40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip


class Metadata:
    """A file's keys and values. A value's type is checked when it is asked for."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self.values = path, values

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.require(key, kind) if key in self.values else None

    def require(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            raise FormatError(f"{self.path} lacks the key {key}")
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            raise FormatError(f"{key} of {self.path} is not usable: {error}") from None

    def refusal(self, key: str) -> FormatError:
        return FormatError(f"{self.path} sets {key} to {self.values[key]!r:.60}, which tgd cannot follow")


class Entry(NamedTuple):
    """A tensor in its file."""

    name: str
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of ggml's
    type: str  # ggml's name for it, such as Q4_K
    file: OpenFile
    offset: int

    @property
    def is_readable(self) -> bool:
        return self.type in FLOAT_TYPES or self.type in WEIGHT_FORMATS

    @property
    def block(self) -> tuple[int, int]:
        """The weights in a block, and its bytes."""
        if self.type in FLOAT_TYPES:
            return 1, FLOAT_TYPES[self.type].itemsize
        return WEIGHT_FORMATS[self.type].block, WEIGHT_FORMATS[self.type].size

    @property
    def size(self) -> int:
        weights, size = self.block
        return math.prod(self.shape) // weights * size


def read_header(path: Path) -> tuple[Metadata, list[Entry]]:
    file = OpenFile(path)
    if (size := path.stat().st_size) < len(MAGIC) or file.read(0, len(MAGIC)) != MAGIC:
        raise FormatError(f"{path} is damaged, or not a GGUF file: it does not start with {MAGIC.decode()}")
    with path.open("rb") as opened, mmap.mmap(opened.fileno(), min(size, _MOST_BYTES), access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(path, data)
        _check_version(path, cursor.number(4))
        tensors, keys = cursor.count("tensors", _MOST_ENTRIES), cursor.count("keys", _MOST_ENTRIES)
        pairs = [(cursor.string(), cursor.value(cursor.number(4))) for _ in range(keys)]
        entries = [cursor.entry(file) for _ in range(tensors)]
    check_distinct(path, "key", [key for key, _ in pairs])
    metadata = Metadata(path, dict(pairs))
    if (alignment := metadata.get("general.alignment", int)) is None:
        alignment = 32
    if alignment < 1 or alignment & alignment - 1:
        raise _damaged(path, f"its general.alignment is {alignment}, which is no power of two")
    if askew := [entry.name for entry in entries if entry.offset % alignment]:
        raise _damaged(path, f"{askew[0]} does not start at a multiple of {alignment} bytes")
    start = cursor.at + -cursor.at % alignment
    entries = [entry._replace(offset=start + entry.offset) for entry in entries]
    readable = sorted((entry for entry in entries if entry.is_readable), key=lambda entry: entry.offset)
    _check_places(path, size, readable)
    if entries and len(readable) == len(entries):  # the size of any other is not known
        _check_gaps(path, range(start, size), readable, alignment)
    return metadata, entries


def check_distinct(path: Path, what: str, names: list[str]) -> None:
    for name, following in itertools.pairwise(sorted(names)):
        if name == following:
            raise _damaged(path, f"it has the {what} {name!r:.80} twice")


def _check_version(path: Path, version: int) -> None:
    if version in (2 << 24, 3 << 24):
        raise FormatError(f"{path} was written for a big-endian machine, and tgd reads little-endian GGUF")
    if version not in (2, 3):
        raise FormatError(f"{path} is in version {version} of GGUF, and tgd reads versions 2 and 3")


def _check_places(path: Path, size: int, entries: list[Entry]) -> None:
    end, previous = 0, ""
    for entry in entries:
        if entry.shape[-1] % entry.block[0]:
            raise _damaged(path, f"the rows of {entry.name} are not whole blocks of {entry.type}")
        if entry.offset < end:
            raise _damaged(path, f"{entry.name} overlaps {previous}")
        end, previous = entry.offset + entry.size, entry.name
    if end > size:
        raise FormatError(f"{path} is truncated or damaged: it has {size:,} bytes, and its tensors end at byte {end:,}")


def _check_gaps(path: Path, data: range, entries: list[Entry], alignment: int) -> None:
    """GGUF has no checksum. A damaged type or count can leave a sound header, and bytes that no tensor has."""
    end, previous = data.start, "the header"
    for entry in entries:
        if entry.offset - end >= alignment:
            raise _damaged(path, f"no tensor has the {entry.offset - end:,} bytes between {previous} and {entry.name}")
        end, previous = entry.offset + entry.size, entry.name
    if data.stop - end >= alignment:  # llama.cpp loads such a file
        warnings.warn(f"{path} may be damaged: it has {data.stop - end:,} bytes after its last tensor", stacklevel=1)


def _damaged(path: Path, reason: str) -> FormatError:
    return FormatError(f"{path} is damaged: {reason}")


class _Cursor:
    """Reads the header from front to back. No count or length is believed before it is checked."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._items = path, data, 0
        self.at = len(MAGIC)

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self._data):
            raise self._overrun()
        return self._data[start : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, most: int) -> int:
        if (count := self.number(8)) > most:
            raise _damaged(self._path, f"its header claims {count:,} {what}, and tgd reads up to {most:,}")
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            [number] = self._numbers(kind, 1)
            return float(str(number)) if isinstance(number, np.float32) else number.item()  # 1e-5, as it was written
        kind, count = self.number(4), self.number(8)
        self._items += count
        if self._items > _MOST_ITEMS:
            raise _damaged(self._path, f"its arrays claim {self._items:,} items, and tgd reads up to {_MOST_ITEMS:,}")
        return self._strings(count) if kind == _STRING else self._numbers(kind, count).tolist()

    def entry(self, file: OpenFile) -> Entry:
        name = self.string()
        if not name.isprintable() or len(name) > 256:
            raise _damaged(self._path, f"a tensor has the name {name!r:.80}")
        if not 1 <= (axes := self.number(4)) <= 4:
            raise _damaged(self._path, f"{name} has {axes:,} dimensions")
        shape = tuple(reversed([self.number(8) for _ in range(axes)]))
        if not all(shape):
            raise _damaged(self._path, f"{name} has the empty shape {list(shape)}")
        kind = self.number(4)
        return Entry(name, shape, _TENSOR_TYPES.get(kind, f"type {kind}"), file, self.number(8))

    def _numbers(self, kind: int, count: int) -> np.ndarray[Any, Any]:
        if kind not in _NUMBERS:
            raise _damaged(self._path, f"the value at byte {self.at:,} has the unknown type {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> list[str]:
        """A vocabulary makes this loop most of the time that a header takes, so it calls no method of ours."""
        data, at, end, length_at = self._data, self.at, len(self._data), struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            if start > end or (at := start + length_at(data, at)[0]) > end:
                raise self._overrun()
            strings.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        return strings

    def _overrun(self) -> FormatError:
        if len(self._data) == _MOST_BYTES:
            return _damaged(self._path, f"its header is longer than the {_MOST_BYTES >> 20} MiB that tgd reads")
        return FormatError(f"{self._path} is truncated or damaged: its header runs past the end of the file")
