"""A user's keys, invitations and aliases on disk. Each is a private JSON file with a version, written whole."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TypeVar

import msgspec

from tgd.runtime.errors import FormatError
from tgd.runtime.files.atomic import draft_of, make_private
from tgd.runtime.keys.tokens import redacted

VERSION = 1
_NAME = re.compile(r"\w[\w.@-]{0,62}", re.ASCII)


class Record(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION


R = TypeVar("R", bound=Record)


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def named(folder: Path, name: str) -> Path:
    if not is_name(name):
        raise ValueError(f"{redacted(name)!r} is not a name: use up to 63 letters, digits, dots, dashes and @")
    return folder / f"{name}.json"


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.json") if is_name(path.stem))


def read(path: Path, kind: type[R]) -> R:
    data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")  # as some editors save it
    try:
        if (version := msgspec.json.decode(data, type=Record).version) != VERSION:
            raise FormatError(f"{path} is of version {version}, which this tgd does not read: upgrade it")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise FormatError(f"{path} is damaged") from None  # the decoder's words might quote a secret


def write(path: Path, record: Record, may_replace: bool = True) -> None:
    """Without `may_replace`, raises FileExistsError rather than lose what is there, also in a race."""
    make_private(path.parent)
    with draft_of(path, 0o600, may_replace) as file:
        file.write(msgspec.json.encode(record) + b"\n")
