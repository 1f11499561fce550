"""A model's weights as they lie in their files, for work on the client that takes them a piece at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_PIECE = 1 << 20


class StoredTensor(NamedTuple):
    name: str
    dtype: str  # as safetensors names it
    shape: list[int]
    path: Path
    offset: int
    size: int

    def read(self, start: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            return file.read(min(size, self.size - start))

    def equals(self, other: StoredTensor) -> bool:
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(
            self.read(start, _PIECE) == other.read(start, _PIECE) for start in range(0, self.size, _PIECE)
        )


def stored_in(shards: Iterable[Path]) -> Iterator[StoredTensor]:
    """Of files that `tgd.load` has accepted."""
    for shard in shards:
        with shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            yield StoredTensor(name, entry["dtype"], entry["shape"], shard, start + begin, end - begin)
