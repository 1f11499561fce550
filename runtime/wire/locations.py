"""Where a buffer's contents lie in files: the views of runtime/files/views.py, as messages. None holds a path."""

from __future__ import annotations

from typing import Annotated, TypeAlias

from msgspec import Meta

from tgd.runtime.wire.base import Count, Key, Label, Message

MAX_UNITS = 1 << 22  # that a Pick takes from a row

_Positive: TypeAlias = Annotated[int, Meta(gt=0, lt=1 << 62)]


class HubFile(Message, frozen=True):
    repository: Label
    commit: Label
    name: Label


class File(Message, frozen=True):
    """Any file that has this size and fingerprint."""

    size: Count
    fingerprint: Key
    origin: HubFile | None


class Slice(Message, frozen=True):
    source: Location
    offset: Count
    size: Count


class Pick(Message, frozen=True):
    """The source is rows of `count` units, each of `unit` bytes. This has some runs of each row."""

    source: Location
    count: _Positive
    unit: _Positive
    runs: Annotated[list[tuple[Count, _Positive]], Meta(min_length=1)]  # the first unit of each, and how many

    def __post_init__(self) -> None:
        if sum(length for _, length in self.runs) > MAX_UNITS or max(map(sum, self.runs)) > self.count:
            raise ValueError(f"a Pick takes units past the end of a row, or more than {MAX_UNITS}")


class Stack(Message, frozen=True):
    """So many bytes of each part, one after the other."""

    parts: list[Location]
    part_size: _Positive


Location: TypeAlias = File | Slice | Pick | Stack
