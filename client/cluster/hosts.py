"""Hosts as people give them: an address, maybe with an invitation's token, or an alias for one."""

from __future__ import annotations

import re
from pathlib import Path

from msgspec import Struct

from tgd.runtime import settings
from tgd.runtime.address import Address, unquoted
from tgd.runtime.errors import AuthError
from tgd.runtime.files import records
from tgd.runtime.keys.tokens import Token, redacted


class Alias(records.Record, frozen=True):
    address: str  # with its token
    shell: tuple[str, ...] = ()  # if `tgd up` started it: what runs a command on its machine
    command: str = ""  # what tgd is called there
    is_adopted: bool = False  # if the daemon was running before

    def __repr__(self) -> str:
        return f"<Alias of {redacted(self.address)}>"


class Host(Struct, frozen=True):
    name: str  # for messages, so never with a token
    address: Address
    token: Token | None = None
    picks: tuple[int, ...] | None = None  # of its devices

    @staticmethod
    def parse(text: str) -> Host:
        if not isinstance(text, str):
            raise TypeError(f"a host is given as a str, not as a {type(text).__name__}")
        location, mark, picks = map(unquoted, text.partition("#"))
        if mark and not re.fullmatch(r"\d+(\s*,\s*\d+)*", picks, re.ASCII):
            raise ValueError(f"{redacted(text)!r} is not a choice of devices: write them as numbers, as in gpu1#0,2")
        alias = read_alias(location := _as_added(location))
        address, token = split_token(alias.address if alias else location)
        picked = tuple(dict.fromkeys(map(int, picks.split(",")))) if mark else None
        return Host(location if alias else str(address), address, token, picked)


def split_token(text: str) -> tuple[Address, Token | None]:
    match = re.fullmatch(r"((?:tgd|tcp)://[^/]+|[^/]*[^/:])/(.+?)[/\s]*", unquoted(text), re.DOTALL | re.IGNORECASE)
    if not match or not (match[1].strip() and match[2].strip()):
        return Address.parse(text), None
    address = Address.parse(match[1])
    if re.search("[#/:,]", match[2]):
        raise ValueError(f"more than a token follows {address}: give one address, and pick devices when you connect")
    if (token := Token.parse(match[2])) is None:
        raise AuthError(
            f"the token for {address} is cut short or mistyped: copy the whole line that `tgd invite` printed"
        )
    return address, token


def join_token(address: Address, token: Token | None) -> str:
    return f"{address}/{token.reveal()}" if token else str(address)


def aliases() -> list[str]:
    return records.names_in(_folder())


def read_alias(name: str) -> Alias | None:
    path = records.named(_folder(), name) if records.is_name(name) else None
    return records.read(path, Alias) if path and path.exists() else None


def alias_path(name: str) -> Path:
    if name.isdecimal():
        raise ValueError(f"{name} cannot be an alias, since it would read as a device's number")
    return records.named(_folder(), name)


def _as_added(name: str) -> str:
    """The alias as it was added, if just one differs from this name only in its capitals."""
    alike = [alias for alias in aliases() if alias.lower() == name.lower()] if records.is_name(name) else []
    return alike[0] if len(alike) == 1 else name


def _folder() -> Path:
    return settings.home() / "aliases"
