"""The model files that this host may read for a client: those in its operator's folders, and perhaps the hub's.

A client names a file by its size and fingerprint, and never by a path. What is read is checked against the client's
hash, and whatever goes wrong here is only a miss, after which the client sends the data.
"""

from __future__ import annotations

import itertools
import logging
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from blake3 import blake3

from tgd.runtime.errors import FormatError
from tgd.runtime.files.hub import download
from tgd.runtime.files.views import OpenFile
from tgd.runtime.wire.locating import view_of
from tgd.runtime.wire.locations import File, HubFile, Location

log = logging.getLogger("tgd")

MAX_ENTRIES = 100_000  # of one allowed folder, that are looked at
_MAX_OPEN = 256
_PAUSE = 30.0  # seconds of disuse, after which files are looked for again
_PATH = re.compile(r"\w[\w.+=@ -]*(/\w[\w.+=@ -]*)*")  # relative, and with no `..`
_COMMIT = re.compile("[0-9a-f]{40}")


class HostFiles:
    def __init__(self, folders: Sequence[str] = (), downloads: str | None = None) -> None:
        """The folders are real paths. The hub's files go to `downloads`. Without that, the hub is not asked."""
        self._folders = [Path(folder) for folder in folders]
        self._downloads = downloads
        self._found: dict[File, OpenFile | None] = {}
        self._last_use = 0.0
        self._has_warned = self._has_hub_failed = False

    def get(self, location: Location, offset: int, size: int, digest: bytes) -> bytes | None:
        if time.monotonic() - self._last_use > _PAUSE or len(self._found) > _MAX_OPEN:
            self._found.clear()
            self._has_warned = self._has_hub_failed = False
        try:
            data = view_of(location, self._open).read(offset, size)
            if len(data) == size and blake3(data).digest() == digest:
                return data
            self._warn("a file here differs from the client's")
        except FileNotFoundError:
            pass
        except Exception as error:  # a disk that fails, a file that has changed, or a location that does not fit it
            self._warn(f"cannot read a model's file: {error!r}")
        finally:
            self._last_use = time.monotonic()
        return None

    def _open(self, wanted: File) -> OpenFile:
        if wanted not in self._found:
            self._found[wanted] = file = next(self._copies(wanted), None)
            if file:
                log.info("reading weights from %s", file.path)
            else:
                log.info("found no copy of the client's file of %d bytes, so its weights will be sent", wanted.size)
        if (file := self._found[wanted]) is None:
            raise FileNotFoundError
        return file

    def _copies(self, wanted: File) -> Iterator[OpenFile]:
        for folder in self._folders:
            yield from _copies_in(folder, wanted)
        if self._downloads and wanted.origin and not self._has_hub_failed:
            file = _download(wanted.origin, self._downloads)
            self._has_hub_failed = file is None  # or a silent hub would be waited for again with each shard
            if file and file.fingerprint == wanted.fingerprint:
                yield file
            elif file:
                log.warning("%s is not what the client has. If it is damaged, delete it", file.path.resolve())

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s. Those weights will be sent", problem)


def _copies_in(root: Path, wanted: File) -> Iterator[OpenFile]:
    """The walk goes by descriptors and follows no link, so one that is swapped in meanwhile leads nowhere either."""
    entries = _entries(root)
    for path, folder in itertools.islice(entries, MAX_ENTRIES):
        try:
            file = _open_if_sized(path, folder, root, wanted.size)
            if file and file.fingerprint == wanted.fingerprint:
                yield file
        except FileNotFoundError:  # a link to nothing, or a file that has just gone
            pass
        except (OSError, FormatError) as error:
            log.warning("cannot read %s: %s", path, error)
    if next(entries, None):
        log.warning("only the first %d files of %s are looked at: allow smaller folders", MAX_ENTRIES, root)


def _entries(root: Path) -> Iterator[tuple[Path, int]]:
    """Each with a descriptor of its folder."""

    def skip(error: OSError) -> None:
        log.warning("cannot look through all of %s: %s", root, error)

    try:
        for parent, _, names, folder in os.fwalk(root, onerror=skip):
            yield from ((Path(parent, name), folder) for name in names)
    except OSError as error:
        skip(error)


def _open_if_sized(path: Path, folder: int, root: Path, size: int) -> OpenFile | None:
    name, status = path.name, os.lstat(path.name, dir_fd=folder)
    if stat.S_ISLNK(status.st_mode) and (blob := _blob_behind(path, root)):
        name, status = str(blob), blob.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size != size:
        return None
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    file = OpenFile(path, descriptor)
    return file if os.path.samestat(status, os.fstat(descriptor)) else None


def _blob_behind(link: Path, root: Path) -> Path | None:
    """Where the root is a part of a Hugging Face cache, its links may lead to that cache's stores of contents."""
    repository = next((folder for folder in (root, *root.parents) if folder.name.startswith("models--")), None)
    if repository is None:
        return None
    target = Path(os.path.realpath(link))
    return target if any(target.is_relative_to(each / "blobs") for each in (repository, repository.parent)) else None


def _download(origin: HubFile, folder: str) -> OpenFile | None:
    if not (_PATH.fullmatch(origin.repository) and _PATH.fullmatch(origin.name) and _COMMIT.fullmatch(origin.commit)):
        log.warning("%r is not the name of a file on the hub", origin)
        return None
    log.info("getting %s of %s from the hub", origin.name, origin.repository)
    try:
        return OpenFile(download(origin.repository, origin.name, origin.commit, folder))
    except Exception as error:
        log.warning("cannot download %s of %s: %.200r", origin.name, origin.repository, error)
        return None
