"""Where a daemon listens: a TCP host and port, or a socket file on this machine."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass

DEFAULT_PORT = 7470
_TCP = re.compile(r"(?:(?:tgd|tcp)://)?(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d+))?/?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Address:
    location: str  # a host, or the path of a socket file
    port: int | None  # None for a socket file

    @staticmethod
    def parse(text: str, default_port: int | None = None) -> Address:
        text = text.strip()
        if text.startswith(("ipc://", "/")) and (path := text.removeprefix("ipc://")):
            return Address(os.path.abspath(path), None)
        match = _TCP.fullmatch(f"[{text}]" if _is_ipv6(text) else text)
        if not match or int(match["port"] or 0) > 65535 or (match["name"] or "").isdecimal():
            raise ValueError(f"{text!r} is not an address: write HOST, HOST:PORT, [IPV6]:PORT or ipc:///PATH")
        return Address(match["v6"] or match["name"], int(match["port"] or default_port or DEFAULT_PORT))

    @property
    def is_ipv6(self) -> bool:
        return self.port is not None and ":" in self.location

    @property
    def endpoint(self) -> str:
        """The address as ZeroMQ spells it."""
        if self.port is None:
            return f"ipc://{self.location}"
        return f"tcp://[{self.location}]:{self.port}" if self.is_ipv6 else f"tcp://{self.location}:{self.port}"

    def at_offset(self, offset: int) -> Address:
        """The address of one of this daemon's engines."""
        if self.port is None:
            return Address(f"{self.location}.{offset}", None)
        return Address(self.location, self.port + offset)

    def __str__(self) -> str:
        return self.endpoint.replace("tcp://", "tgd://", 1)


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).version == 6
    except ValueError:
        return False
