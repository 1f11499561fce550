"""What a supervisor and the processes that it starts say to each other, as lines of JSON."""

import os
import sys

from msgspec import Struct

from tgd.runtime.devices import DeviceInfo


class Offer(Struct, frozen=True):
    """A device that has been seen to work."""

    platform: int
    index: int
    info: DeviceInfo
    shares_memory: bool


class Setup(Struct, frozen=True):
    """To a new engine."""

    address: str  # the daemon's
    key: bytes
    offers: list[Offer]


class Ready(Struct, frozen=True):
    """From an engine that is listening."""

    offset: int


def python_command(module: str) -> list[str]:
    # -P keeps a file in the working folder from standing in for a module.
    return [sys.executable, "-P", "-m", module]


def claim_stdout() -> int:
    """Keeps standard output for messages, and sends what drivers and kernels print to standard error instead."""
    private = os.dup(1)
    os.dup2(2, 1)
    return private
