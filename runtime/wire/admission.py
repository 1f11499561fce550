"""Messages between a client and a supervisor. Hello, Inquire and Refused keep their form in every version."""

from typing import TypeAlias

from msgspec import Struct

from tgd.runtime.devices import DeviceInfo
from tgd.runtime.wire.base import Count, Failure, Key, Label, Message, Seconds


class Hello(Message, frozen=True):
    versions: tuple[Count, Count]
    lease: Seconds  # how much of the client's silence to sit out
    key: Key  # a secret of the client's choosing, which names the session and opens its engine
    host: Label  # what the client calls this host, for error messages
    client: Label  # what it calls itself, for the log


class Renew(Message, frozen=True):
    """Keeps a session's lease."""

    epoch: bytes
    key: Key


class Goodbye(Message, frozen=True):
    key: Key


class Inquire(Message, frozen=True):
    versions: tuple[Count, Count]


class Relay(Message, frozen=True):
    """The frames that follow are for the engine whose ticket has this public key."""

    engine: Key


class Welcome(Message, frozen=True):
    version: Count
    epoch: bytes  # new at each start of the daemon
    ticket: Key  # the CURVE secret with which the client, and its other engines, dial this engine
    offset: int  # of the engine's address from the daemon's
    lease: Seconds
    devices: list[DeviceInfo]
    advertised: str | None  # the daemon's address for other hosts, if not the one that the client dialled
    has_cache: bool


class Alive(Message, frozen=True):
    """Answers Renew, and a Hello whose engine is still starting."""


class Refused(Message, frozen=True):
    """There is no such session, or there will be none."""

    failure: Failure


# The parts of a Status are maps, so that they can grow.


class DeviceStatus(Struct, frozen=True):
    name: str
    kind: str
    memory_total: int
    memory_used: int
    backend: str = "opencl"


class ClientStatus(Struct, frozen=True):
    name: str  # of its invitation
    label: str  # what it calls itself
    engine: int  # a process id
    seconds: float
    silence: float
    is_busy: bool
    memory_used: int
    kernels: int
    peer_bytes: int


class HostStatus(Struct, frozen=True):
    version: str
    seconds: float
    is_encrypted: bool
    is_draining: bool
    devices: list[DeviceStatus]
    clients: list[ClientStatus]
    cache_used: int
    cache_limit: int
    totals: dict[str, int]  # since the start, by the names of the counters in its metrics


class Status(Message, frozen=True):
    host: HostStatus


ToSupervisor: TypeAlias = Hello | Renew | Goodbye | Inquire | Relay
FromSupervisor: TypeAlias = Welcome | Alive | Refused | Status
