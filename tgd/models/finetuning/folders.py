"""Replaces several files of a folder together, or none of them."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tgd.client.cluster.connections.signals import uninterrupted
from tgd.runtime.files.atomic import draft_of, naming


@contextlib.contextmanager
def draft_folder(folder: Path, is_outdated: Callable[[str], bool] = lambda name: False) -> Iterator[Path]:
    """An empty folder to write in. When the block ends without an error, its entries move into `folder`.

    They take the place of those with the same names, and of those that `is_outdated` names. All others stay.
    """
    is_new = not folder.exists()
    with naming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # Inside the folder, it is on the same file system, even if the folder is a mount point.
        work = Path(tempfile.mkdtemp(".tmp", ".", folder))
    new, old = work / "new", work / "old"
    try:
        with naming(folder):
            new.mkdir()
            old.mkdir()
            yield new
            added = sorted(os.listdir(new))
            dropped = [name for name in sorted(os.listdir(folder)) if name in added or is_outdated(name)]
            moves = [(folder / name, old / name) for name in dropped] + [(new / name, folder / name) for name in added]
            with uninterrupted:
                _move_all(moves)
                shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        # These go only if they are empty, so an earlier file that could not be put back is still there.
        for each in (old, work, folder) if is_new else (old, work):
            with contextlib.suppress(OSError):
                each.rmdir()


def write_file(path: Path, contents: bytes) -> None:
    """It is on the disk before it can take the place of another."""
    path.parent.mkdir(exist_ok=True)
    with draft_of(path) as file:
        file.write(contents)


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    write_file(path, json.dumps(dict(contents), indent=2).encode() + b"\n")


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
