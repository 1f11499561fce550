"""Messages between a client and a supervisor. Hello and Refused keep their form in every version."""

from typing import Annotated, TypeAlias

from msgspec import Meta

from tgd.runtime.devices import DeviceInfo
from tgd.runtime.wire.base import Count, Failure, Message


class Hello(Message, frozen=True):
    versions: tuple[Count, Count]
    lease: Annotated[float, Meta(gt=0)]  # how many seconds of the client's silence to sit out


class Renew(Message, frozen=True):
    """Keeps a session's lease."""

    epoch: bytes
    key: bytes


class Goodbye(Message, frozen=True):
    epoch: bytes
    key: bytes


class Welcome(Message, frozen=True):
    version: Count
    epoch: bytes  # new at each start of the daemon
    key: bytes  # names the session, and opens its engine
    offset: Count  # of the engine's address from the daemon's
    lease: float
    devices: list[DeviceInfo]
    advertised: str | None  # the daemon's address for other hosts, if not the one that the client dialled


class Alive(Message, frozen=True):
    """Answers Renew, and a Hello whose engine is still starting."""


class Refused(Message, frozen=True):
    """There is no such session, or there will be none."""

    failure: Failure


ToSupervisor: TypeAlias = Hello | Renew | Goodbye
FromSupervisor: TypeAlias = Welcome | Alive | Refused
