"""What a supervisor and its engines say to each other, as lines of JSON."""

from msgspec import Struct

from tgd.runtime.backends.offers import Offer
from tgd.runtime.memory_pool import Allowance


class Setup(Struct, frozen=True, tag=True):
    """To a new engine."""

    address: str  # the daemon's
    secret: bytes | None  # the host's, if it encrypts
    offers: list[Offer]
    cache: str
    cache_size: int
    folders: list[str]  # from which it may read weights
    downloads: str | None  # the folder for files from the hub, if it may get those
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
    peer_messages: int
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
