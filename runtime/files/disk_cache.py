"""Files that are costly to make, by key, in a folder that any number of processes share.

An entry appears whole or not at all, and is checked whenever it is read, so damage is only a miss and no write needs
a lock or a sync. The folder is bounded in 16 parts, so that a write looks at few files.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

from blake3 import blake3

from tgd.runtime.errors import CacheError
from tgd.runtime.files.atomic import make_private

_PARTS = 16
_BLOCK = 4096  # the least that a file takes


class DiskCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self._limit = limit

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        data = entry[blake3.digest_size :]
        return data if entry.startswith(_checksum(path, data)) else None

    def put(self, key: str, data: bytes) -> None:
        """Drops the entries that were used longest ago, as far as it needs their room."""
        path = self._path(key)
        try:
            make_private(path.parent)
            _evict(path.parent, self._limit // _PARTS - len(data) - _BLOCK)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                try:
                    draft.write(_checksum(path, data) + data)
                    draft.flush()
                    with contextlib.suppress(FileNotFoundError):  # another process has needed its room
                        os.replace(draft.name, path)
                finally:
                    Path(draft.name).unlink(missing_ok=True)
        except OSError as error:
            raise self.unwritable(error) from None

    def unwritable(self, error: OSError) -> CacheError:
        return CacheError(f"cannot write to {self.folder}: {error.strerror}. TGD_HOME moves that folder")

    def _path(self, key: str) -> Path:
        name = blake3(key.encode()).hexdigest()
        return self.folder / name[0] / name[1:]


def _checksum(path: Path, data: bytes) -> bytes:
    return blake3(path.name.encode() + data).digest()


def _evict(part: Path, room: int) -> None:
    entries = []
    for entry in os.scandir(part):
        with contextlib.suppress(FileNotFoundError):
            entries.append(((status := entry.stat()).st_mtime_ns, max(status.st_size, _BLOCK), entry.path))
    for _, size, name in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            Path(name).unlink(missing_ok=True)
