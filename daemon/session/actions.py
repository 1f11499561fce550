"""What a session asks of the world. An action on a device is answered with `Session.complete`."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from tgd.daemon.session.graphs import Burst, Run
from tgd.daemon.session.memory import Region
from tgd.runtime.wire.commands import Copy, Launch, Meet, Report
from tgd.runtime.wire.peers import Envelope


class Compile(NamedTuple):
    """Results in a binary."""

    device: int
    source: str


class EnqueueStep(NamedTuple):
    burst: Burst
    run: Run
    step: Launch | Copy


class EnqueueBurst(NamedTuple):
    burst: Burst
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


DeviceAction: TypeAlias = Compile | EnqueueStep | EnqueueBurst | Drain | Store | Load | Move


class TellClient(NamedTuple):
    report: Report
    payload: memoryview | None


class TellPeer(NamedTuple):
    peer: int
    envelope: Envelope
    payload: memoryview | None


NetworkAction: TypeAlias = TellClient | TellPeer | Meet
