"""The actions that an engine's rules ask for. An action on a device is answered with `Session.complete`."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from tgd.daemon.tasks.events import EventLog
from tgd.daemon.tasks.graphs import BoundReplay, KernelBatch
from tgd.daemon.tasks.memory import Region
from tgd.daemon.tasks.scheduler import Task
from tgd.runtime.wire.commands import Forget, Meet, Report
from tgd.runtime.wire.locations import Location
from tgd.runtime.wire.peers import Chunk, Grant, TransferId


class Compile(NamedTuple):
    """Build a program. The result is a module."""

    device: int
    source: str
    format: str


class EnqueueStep(NamedTuple):
    """Check one step, and put it on its device's queue."""

    batch: KernelBatch
    replay: BoundReplay
    position: int  # in the batch


class EnqueueBatch(NamedTuple):
    """Put a batch whose steps have all been checked on its device's queue."""

    batch: KernelBatch
    replay: BoundReplay


class SetArguments(NamedTuple):
    """Do the part of an EnqueueBatch that need not wait for earlier work."""

    batch: KernelBatch
    replay: BoundReplay


class Synchronize(NamedTuple):
    """Wait for all that is on a device's compute queue."""

    device: int


class Store(NamedTuple):
    """Write host memory to a region."""

    target: Region
    data: memoryview


class Load(NamedTuple):
    """Read a region. The result is a memoryview, which is valid until the region is next written."""

    source: Region


class Move(NamedTuple):
    """Copy between two devices of this host."""

    target: Region
    source: Region


class CacheWrite(NamedTuple):
    """Put data in the weight cache."""

    data: memoryview


class CacheRead(NamedTuple):
    """Look in the weight cache. The result is bytes, or None."""

    digest: bytes
    size: int


class FileRead(NamedTuple):
    """Look in this host's files for bytes that have this hash. The result is those, or None."""

    location: Location
    offset: int
    size: int
    digest: bytes


class SetProfiling(NamedTuple):
    """Time the steps on the compute queues into this log from now on, or into none."""

    log: EventLog | None


class ReadTimes(NamedTuple):
    """Put the steps that have ended in the log."""


DeviceAction: TypeAlias = (
    Compile
    | EnqueueStep
    | EnqueueBatch
    | SetArguments
    | Synchronize
    | Store
    | Load
    | Move
    | CacheWrite
    | CacheRead
    | FileRead
    | SetProfiling
    | ReadTimes
)


class WaitForPeer(NamedTuple):
    """What a task yields to sleep until its peer has said something about a transfer, or is lost."""

    listeners: dict[TransferId, Task]
    transfer: TransferId


class SendToClient(NamedTuple):
    report: Report
    payload: memoryview | None


class SendToPeer(NamedTuple):
    peer: int
    body: Chunk | Grant
    payload: memoryview | None


NetworkAction: TypeAlias = SendToClient | SendToPeer | Meet | Forget
