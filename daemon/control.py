"""What a supervisor and the processes that it starts say to each other, as lines of JSON."""

import os
import sys

import msgspec
from msgspec import Struct

from tgd.runtime.devices import DeviceInfo
from tgd.runtime.pool import Allowance


class Offer(Struct, frozen=True):
    """A device that has been seen to work."""

    platform: int
    index: int
    info: DeviceInfo
    shares_memory: bool
    is_narrowed: bool = False  # its driver gets wide vectors wrong

    def limited_to(self, size: int) -> "Offer":
        info = msgspec.structs.replace(self.info, memory_total=min(size, self.info.memory_total))
        return msgspec.structs.replace(self, info=info)


class Setup(Struct, frozen=True, tag=True):
    """To a new engine."""

    address: str  # the daemon's
    secret: bytes | None  # the host's, if it encrypts
    offers: list[Offer]
    cache: str
    cache_size: int
    ticket: bytes = b""


class Assign(Struct, frozen=True, tag=True):
    """To an engine that gets a client."""

    key: bytes
    host: str  # as the client calls it
    client: str


class Ready(Struct, frozen=True, tag=True):
    """From an engine that is listening."""

    offset: int


class Usage(Struct, frozen=True, tag=True):
    """From an engine, a few times a second while it changes."""

    memory_used: list[int]
    kernels: int
    peer_bytes: int
    batches: int
    is_busy: bool


class Claim(Struct, frozen=True, tag=True):
    """From an engine that wants to hold this much of a device in all."""

    device: int
    total: int


class Granted(Struct, frozen=True, tag=True):
    allowance: Allowance


class Trim(Struct, frozen=True, tag=True):
    """To an engine, when another is short of memory."""


def line(message: Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def python_command(module: str) -> list[str]:
    # -P keeps a file in the working folder from standing in for a module.
    return [sys.executable, "-P", "-m", module]


def claim_stdout() -> int:
    """Keeps standard output for messages, and sends what drivers and kernels print to standard error instead."""
    private = os.dup(1)
    os.dup2(2, 1)
    return private
