"""A client's view of its files as a Location, and that as a host's view of its own."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import assert_never

import numpy as np

from tgd.runtime.files.views import Extent, OpenFile, Picked, Readable, Stacked
from tgd.runtime.wire.base import MAX_LABEL
from tgd.runtime.wire.locations import MAX_UNITS, File, HubFile, Location, Pick, Slice, Stack

_IN_HUB_CACHE = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")
_MAX_LINKS = 8


def location_of(view: Readable) -> Location | None:
    """None if the client computes its bytes."""
    match view:
        case OpenFile():
            return File(view.size, view.fingerprint, _origin(view))
        case Extent() if source := location_of(view.file):
            return Slice(source, view.offset, view.size)
        case Picked() if len(view.chosen) <= MAX_UNITS and (source := location_of(view.source)):
            firsts = np.flatnonzero(np.r_[True, np.diff(view.chosen) != 1])
            runs = zip(view.chosen[firsts].tolist(), np.diff(firsts, append=len(view.chosen)).tolist())
            return Pick(source, view.count, view.unit, list(runs))
        case Stacked() if len(parts := [*filter(None, map(location_of, view.parts))]) == len(view.parts):
            return Stack(parts, view.part_size)
    return None


def view_of(location: Location, open_file: Callable[[File], Readable]) -> Readable:
    match location:
        case File():
            return open_file(location)
        case Slice():
            return Extent(view_of(location.source, open_file), location.offset, location.size)
        case Pick():
            starts, lengths = np.array(location.runs).T
            chosen = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
            return Picked(view_of(location.source, open_file), location.count, location.unit, chosen)
        case Stack():
            return Stacked([view_of(part, open_file) for part in location.parts], location.part_size)
        case _:
            assert_never(location)


def _origin(file: OpenFile) -> HubFile | None:
    """A path in the Hugging Face cache says where its file came from."""
    for path in _names_of(file.path.absolute()):
        found = _IN_HUB_CACHE.fullmatch(path.as_posix())
        if found and all(len(part) <= MAX_LABEL and part.isprintable() for part in found.groups()):
            return HubFile(found[1].replace("--", "/"), found[2], found[3])
    return None


def _names_of(path: Path) -> Iterator[Path]:
    """Links are followed one at a time, since the last leads out of the snapshot, to a blob that is named by a hash."""
    with contextlib.suppress(OSError):  # at the first that is no link
        for _ in range(_MAX_LINKS):
            yield path
            yield (path := Path(os.path.realpath(path.parent), path.name))
            path = Path(os.path.normpath(path.parent / path.readlink()))
