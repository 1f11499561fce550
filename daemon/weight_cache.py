"""The weight cache: pieces of data on this host's disk, by their hash, in a folder for each client.

Engines, also of several daemons, share it under a file lock. A piece is checked against its hash whenever it is read,
so no write needs to be synced, and whatever goes wrong here is only a miss.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from tgd.runtime.files.atomic import make_private

log = logging.getLogger("tgd")


class WeightCache:
    def __init__(self, root: Path, limit: int, client: str = "", pause: float = 5.0) -> None:
        """A load is the upload of one model. It counts as over once the cache has been unused for `pause` seconds."""
        self._pause = pause
        self.limit = limit
        self._root = root / "weights-1"
        self._total = self._root / "total"  # never less than the size of all pieces
        self._folder = self._root / f"for-{client}"
        self._load_start = self._last_use = 0
        self._is_full = self._has_warned = False

    def get(self, digest: bytes, size: int) -> bytes | None:
        self._note_use()
        path = self._folder / digest.hex()
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                data = file.read(size + 1)
            if len(data) == size and blake3(data).digest() == digest:
                self._touch(path)
                return data
            path.unlink()  # so that even a full cache has room for it again
        return None

    def put(self, data: memoryview) -> None:
        self._note_use()
        if self._is_full or len(data) > self.limit:
            return
        try:
            self._put(data)
        except BlockingIOError:
            self._is_full = True
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("cannot write to %s: %s. Weights will be sent again", self._root, error.strerror)

    def _put(self, data: memoryview) -> None:
        path, draft = self._folder / blake3(data).hexdigest(), self._folder / "draft"
        with self._locked() as lock:
            if (total := self.used() + len(data)) > self.limit or not os.pread(lock, 1, 0):
                total = self._evict(len(data)) + len(data)
            self._is_full = total > self.limit
            os.ftruncate(lock, os.pwrite(lock, b"%020d" % (total - len(data) if self._is_full else total), 0))
            if not self._is_full:
                try:
                    draft.write_bytes(data)
                    self._touch(draft)
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)

    def used(self) -> int:
        try:
            return max(0, int(self._total.read_bytes()))
        except FileNotFoundError:
            return 0
        except (OSError, ValueError):
            return self.limit  # which has the next write count them

    def _evict(self, wanted: int) -> int:
        """Drops the pieces that were used longest ago, and returns the size of the rest.

        Those used since this load began stay. Or a model larger than the cache would push out its own start, and
        never be found.
        """
        pieces = []
        for path in self._root.glob("for-*/*"):
            with contextlib.suppress(FileNotFoundError):
                pieces.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in pieces)
        if total + wanted > self.limit:
            for used_at, size, path in sorted(pieces):
                if total + wanted <= self.limit * 7 // 8 or self._load_start <= used_at <= time.time_ns():
                    break
                path.unlink(missing_ok=True)
                total -= size
        return total

    def _note_use(self) -> None:
        if (now := time.time_ns()) - self._last_use > self._pause * 1e9:
            self._load_start, self._is_full = now, False
        self._last_use = now

    def _touch(self, path: Path) -> None:
        os.utime(path, ns=(now := time.time_ns(), now))  # the file system's own clock is coarser

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        make_private(self._folder)
        lock = os.open(self._total, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # Its holder may be frozen, and no client is to wait for another's engine.
            deadline = time.monotonic() + 1
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.001)
            yield lock
        finally:
            os.close(lock)
