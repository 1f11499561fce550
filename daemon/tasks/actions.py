"""What a session asks of the world. An action on a device is answered with `Session.complete`."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from tgd.daemon.tasks.events import EventLog
from tgd.daemon.tasks.graphs import KernelBatch, Run
from tgd.daemon.tasks.memory import Region
from tgd.daemon.tasks.scheduler import Task
from tgd.runtime.wire.commands import Forget, Meet, Report
from tgd.runtime.wire.peers import Chunk, Grant, TransferId


class Compile(NamedTuple):
    """Results in a module."""

    device: int
    source: str
    format: str


class EnqueueStep(NamedTuple):
    batch: KernelBatch
    run: Run
    position: int  # in the batch


class EnqueueBatch(NamedTuple):
    batch: KernelBatch
    run: Run


class SetArguments(NamedTuple):
    """Do the first part of an EnqueueBurst ahead of it."""

    batch: KernelBatch
    run: Run


class Drain(NamedTuple):
    """Wait for all that is on a device's compute queue."""

    device: int


class Store(NamedTuple):
    target: Region
    data: memoryview


class Load(NamedTuple):
    """Results in a memoryview, which holds until the region is next written."""

    source: Region


class Move(NamedTuple):
    """Copy between two devices of this host."""

    target: Region
    source: Region


class Keep(NamedTuple):
    """Put data in the weight cache."""

    data: memoryview


class Fetch(NamedTuple):
    """Results in bytes from the weight cache, or None."""

    digest: bytes
    size: int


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
    | Drain
    | Store
    | Load
    | Move
    | Keep
    | Fetch
    | SetProfiling
    | ReadTimes
)


class Listen(NamedTuple):
    """What a task yields to sleep until its peer has said something about a transfer, or is lost."""

    listeners: dict[TransferId, Task]
    transfer: TransferId


class TellClient(NamedTuple):
    report: Report
    payload: memoryview | None


class TellPeer(NamedTuple):
    peer: int
    body: Chunk | Grant
    payload: memoryview | None


NetworkAction: TypeAlias = TellClient | TellPeer | Meet | Forget
