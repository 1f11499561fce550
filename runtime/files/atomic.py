"""Files that appear whole or not at all, and errors in writing them that name the file."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def draft_of(path: Path, mode: int = 0o666, may_replace: bool = True) -> Iterator[BinaryIO]:
    """A new file, which takes the path once the block has ended and it is on the disk.

    Without `may_replace`, raises FileExistsError rather than lose what is there, also in a race.
    """
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with naming(path):
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            (os.replace if may_replace else os.link)(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Gives the system's errors this path. That of a full disk has none, and a draft's means nothing to the user."""
    try:
        yield
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from None
        if type(error) is OSError:  # as NumPy reports a short write
            raise OSError(f"cannot write {path}: {error}") from None
        raise


def make_private(folder: Path) -> None:
    """Makes what is missing of a path, for this user alone."""
    for part in (*reversed(folder.parents), folder):
        if not part.is_dir():
            try:
                part.mkdir(0o700, exist_ok=True)
            except FileExistsError:
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(part)) from None
