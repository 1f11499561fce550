"""Where a daemon listens: a TCP host and port, or a socket file on this machine."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
import string
from dataclasses import dataclass

from tgd.runtime.keys.tokens import redacted

DEFAULT_PORT = 7470
_TCP = re.compile(r"(?i:(?:tgd|tcp)://)?(?:\[(?P<v6>[^\]]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?/?", re.ASCII)
_FILE = re.compile(r"(?:ipc://|(?=/))(?P<path>.+)", re.DOTALL | re.IGNORECASE)
_GAP = re.compile(r"\s*([:/\[\]])\s*")
_WRAPPING = "\"'`“”„‘’«»<>\ufeff\u200b\xa0" + string.whitespace


def unquoted(text: str) -> str:
    """Without the quotes and spaces that come along when it is pasted from a mail, a chat or a file of settings."""
    return text.strip(_WRAPPING).strip()


@dataclass(frozen=True, slots=True)
class Address:
    location: str  # a host, or the path of a socket file
    port: int | None  # None for a socket file

    @staticmethod
    def parse(text: str, default_port: int | None = None) -> Address:
        text = unquoted(text)
        if file := _FILE.fullmatch(text):
            return Address(os.path.abspath(file["path"]), None)
        match = _TCP.fullmatch(f"[{text}]" if _ip_version(text) == 6 else _GAP.sub(r"\1", text))
        is_host = match and (_ip_version(match["v6"]) == 6 or _is_name(match["name"]))
        if not (match and is_host) or int(match["port"] or 0) > 65535:
            forms = "HOST, HOST:PORT, [IPV6]:PORT or ipc:///PATH"
            raise ValueError(f"{redacted(text)!r} is not an address: write {forms}")
        host, mark, interface = (match["v6"] or match["name"]).partition("%")
        return Address(host.lower() + mark + interface, int(match["port"] or default_port or DEFAULT_PORT))

    @property
    def is_ipv6(self) -> bool:
        return self.port is not None and ":" in self.location

    @property
    def endpoint(self) -> str:
        """The address as ZeroMQ spells it."""
        if self.port is None:
            return f"ipc://{self.location}"
        return f"tcp://[{self.location}]:{self.port}" if self.is_ipv6 else f"tcp://{self.location}:{self.port}"

    @property
    def is_name(self) -> bool:
        """Whether it takes a look-up to dial."""
        return self.port is not None and _ip_version(self.location) is None

    def resolve(self) -> list[Address]:
        """What a name stands for, IPv4 first. Raises OSError if it stands for nothing."""
        if self.port is None or self.is_ipv6:
            return [self]
        found = sorted(socket.getaddrinfo(self.location, None, type=socket.SOCK_STREAM), key=lambda entry: entry[0])
        return list(dict.fromkeys(Address(str(entry[4][0]), self.port) for entry in found))

    @property
    def is_wildcard(self) -> bool:
        return self.location in ("0.0.0.0", "::")

    def from_within(self) -> Address:
        """How this machine reaches what listens here."""
        return Address("::1" if self.is_ipv6 else "127.0.0.1", self.port) if self.is_wildcard else self

    def at_offset(self, offset: int) -> Address:
        """The address of one of this daemon's engines."""
        if self.port is None:
            return Address(f"{self.location}.{offset}", None)
        return Address(self.location, self.port + offset)

    def __str__(self) -> str:
        return self.endpoint.replace("tcp://", "tgd://", 1)


def _is_name(text: str | None) -> bool:
    """A piece of a token is none, so that it goes neither into a message nor to a name server."""
    text = text or ""
    return not text.isdecimal() and all(
        0 < len(label) < (64 if label == label.lower() else 40) for label in text.removesuffix(".").split(".")
    )


def _ip_version(text: str | None) -> int | None:
    try:
        return ipaddress.ip_address(text or "").version
    except ValueError:
        return None
