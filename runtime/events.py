"""What an engine records for a profile: rows of nine 64-bit integers, with times in nanoseconds on its host's clock."""

from enum import IntEnum
from typing import NamedTuple

ROW_FORMAT = "<9q"
MAX_EVENTS = 1 << 24
PEER_SHIFT = 32  # a row of a collective has the other host's rank in the bits of `step` from here on


class Kind(IntEnum):
    STEP = 0  # a kernel, or a copy within a device: timed by the device
    MOVE = 1  # a copy from another device of the host
    SEND = 2
    RECEIVE = 3
    UPLOAD = 4
    DOWNLOAD = 5
    BUILD = 6
    MEMORY = 7  # the device's live bytes have changed


class Row(NamedTuple):
    kind: int
    device: int
    graph: int  # with the replay's number and the step's position among this host's steps; 0 where there is none
    replay: int
    step: int
    ready: int  # when it was asked for; for a STEP, enqueued
    start: int
    end: int
    bytes: int
