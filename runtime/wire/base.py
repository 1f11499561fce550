"""What all messages share: the protocol's version and limits, their form, and how a failure travels."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from tgd.runtime import errors

VERSIONS = (1, 1)  # the oldest and the newest that this side speaks

CHUNK = 1 << 20  # bulk data travels in frames of this size
INLINE = 32 << 10  # data up to this size travels inside a message, and between engines without waiting for credit
WINDOW = 32 << 20  # the credit that a client starts with
BATCH_COST = 128 << 10  # what a batch costs beyond its data, which bounds how far a client runs ahead
# One message of a collective. Each costs Python's time, but an engine gets fresh pages for one of 4 MiB.
MAX_EXCHANGED = 3 << 20
PEER_WINDOW = 12 << 20  # how far one transfer may run ahead of its receiver

MAX_FRAME = 16 << 20
MAX_SMALL_FRAME = 4 << 10  # for a supervisor, and from whoever has shown no key
MAX_ARRAY = 1 << 20
MAX_SOURCE = 4 << 20  # bytes of a program
MAX_STEPS = 1 << 16  # of a graph, on one host
MAX_HANDLES = 1 << 20
MAX_SECONDS = 1e12
MAX_LABEL = 512  # characters
MAX_ORIGINS = 4096  # that both sides number, in the order that they are sent
MAX_PEERS = 256
MAX_TASKS = 1 << 21  # that are unfinished
MAX_QUEUED = 4 * WINDOW  # of a client's unfinished batches, and again of the replies that it has not read
MAX_EARLY = 1 << 30  # of a peer's data that has come before its Receive

Count: TypeAlias = Annotated[int, Meta(ge=0, lt=1 << 62)]
Seconds: TypeAlias = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Key: TypeAlias = Annotated[bytes, Meta(min_length=32, max_length=32)]
Label: TypeAlias = Annotated[str, Meta(max_length=MAX_LABEL)]


class Message(Struct, frozen=True, array_like=True, tag=True, forbid_unknown_fields=True):
    """Encoded as an array: the class's name, then its fields in order."""


class Failure(Message, frozen=True):
    """An error as data. Its id is the same wherever it has spread to, so that a client reports it once."""

    kind: Literal["HostLost", "AuthError", "ProtocolError", "OutOfMemory", "CompileError", "DeviceError"]
    text: str
    id: str = ""

    @property
    def is_loss(self) -> bool:
        """Whether it stems from a host that its client has lost for good."""
        return self.id.startswith("lost ")

    def as_loss_of(self, host: str) -> Failure:
        return Failure(self.kind, self.text, f"lost {host}")

    def exception(self) -> errors.Error:
        kind: type[errors.Error] = getattr(errors, self.kind)
        return kind(self.text)
