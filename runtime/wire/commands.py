"""Messages between a client and its engine. The client picks every handle, and never uses one twice.

A class's name is its tag on the wire, so none can be renamed.
"""

from typing import Annotated, TypeAlias

from msgspec import Meta

from tgd.runtime.collectives import Algorithm, Collective
from tgd.runtime.events import MAX_EVENTS
from tgd.runtime.expr import Expr
from tgd.runtime.items import Symbol
from tgd.runtime.wire.base import BATCH_COST, MAX_PEERS, MAX_STEPS, Count, Failure, Key, Label, Message, Seconds
from tgd.runtime.wire.endpoint import EngineEndpoint
from tgd.runtime.wire.locations import Location

# The steps of a graph. They name buffers by slot: a position in the graph's table of bindings.


class Launch(Message, frozen=True):
    program: Count
    name: Label
    args: list[Count | bytes | Symbol]  # a slot, a scalar's bytes, or a scalar that each replay gives
    global_size: Annotated[tuple[Expr, ...], Meta(min_length=1, max_length=3)]
    local_size: tuple[Annotated[int, Meta(gt=0, lt=1 << 31)], ...]
    reads: list[Count]
    writes: list[Count]


class Copy(Message, frozen=True):
    dst: Count
    src: Count
    size: Expr


class Send(Message, frozen=True):
    src: Count
    size: Expr
    peer: Count
    index: Count  # the same in the peer's Receive


class Receive(Message, frozen=True):
    dst: Count
    size: Expr
    peer: Count
    index: Count


class Exchange(Message, frozen=True):
    """This host's part of a collective."""

    dst: Count
    src: Count
    size: Expr  # of the whole, in bytes
    collective: Collective
    algorithm: Algorithm
    peers: Annotated[list[Count], Meta(min_length=2, max_length=MAX_PEERS)]  # by rank, with this host among them
    rank: Count
    index: Count  # the same on all of them


Step: TypeAlias = Launch | Copy | Send | Receive | Exchange


# Commands.


class Alloc(Message, frozen=True):
    handle: Count
    device: Count
    size: Count
    origin: Label | Count = ""  # the user's line, for an error; or the number of one that was sent before


class Free(Message, frozen=True):
    """Drops buffers, programs and graphs."""

    handles: list[Count]


class Write(Message, frozen=True):
    handle: Count
    offset: Count
    data: bytes | None  # None: the frame that follows the batch
    is_kept: bool = False  # in the weight cache


class Recall(Message, frozen=True):
    """A Write from the weight cache, or from the files that the buffer was located in. It is answered with Recalled."""

    request: Count
    handle: Count
    offset: Count
    size: Count
    digest: Key  # BLAKE3


class Locate(Message, frozen=True):
    """Says where in files a buffer's contents lie, for the Recalls that follow."""

    handle: Count
    location: Location


class Keep(Message, frozen=True):
    """Puts a buffer's contents in the weight cache, in the pieces that Writes would have brought."""

    handle: Count


class Read(Message, frozen=True):
    request: Count
    handle: Count
    offset: Count
    size: Count


class Build(Message, frozen=True):
    handle: Count
    device: Count
    format: str
    source: str
    origin: Label = ""


class Capture(Message, frozen=True):
    handle: Count
    slots: list[tuple[Count, Count]]  # the device and size of each
    steps: Annotated[list[Step], Meta(max_length=MAX_STEPS)]


class Guard(Message, frozen=True):
    """A replay of this graph that a host's loss cuts short is to leave these slots as they were."""

    handle: Count
    slots: list[Count]


class Replay(Message, frozen=True):
    handle: Count
    number: Count
    bindings: list[tuple[Count, Count, Count]]  # slot, buffer and offset, where they differ from the last replay's
    values: dict[str, int | float]
    weight: Count = 0  # in credit, for its transfers


class Sync(Message, frozen=True):
    request: Count
    wait: bool  # for all earlier work


class Meet(Message, frozen=True):
    """Introduces another engine of this client's. Both get the same key, and both dial."""

    peer: Count
    endpoint: EngineEndpoint
    key: Key
    timeout: Seconds


class Forget(Message, frozen=True):
    """The client has lost a peer: fail all transfers with it, until they Meet again."""

    peer: Count
    failure: Failure


class Record(Message, frozen=True):
    """Starts a profile that keeps so many events until they are collected. With 0, ends it."""

    capacity: Annotated[int, Meta(ge=0, le=MAX_EVENTS)]


class Collect(Message, frozen=True):
    request: Count


class Clock(Message, frozen=True):
    request: Count


_OnHandles: TypeAlias = Alloc | Free | Write | Recall | Locate | Keep | Read | Build | Capture | Guard | Replay
Command: TypeAlias = _OnHandles | Sync | Meet | Forget | Record | Collect | Clock


class Batch(Message, frozen=True):
    commands: list[Command]

    def cost(self, payload: memoryview | None) -> int:
        """In credit: about the bytes that an engine holds until the batch is done."""
        total = BATCH_COST + len(payload or b"")
        for command in self.commands:
            # By exact type, since `isinstance` is slow to say no of a Struct.
            if type(command) is Read or type(command) is Recall:
                total += command.size
            elif type(command) is Replay:
                total += command.weight
            elif type(command) is Write:
                total += len(command.data or b"")
            elif type(command) is Build:
                total += len(command.source)
        return total


# Replies.


class Data(Message, frozen=True):
    request: Count
    data: bytes | Failure | None  # None: the frame that follows the report


class Recalled(Message, frozen=True):
    request: Count
    is_found: bool


class Synced(Message, frozen=True):
    request: Count
    kernels: Count
    peer_bytes: Count
    memory_used: list[Count]
    memory_free: list[Count]  # only for a Sync that does not wait, since the supervisor has to be asked
    failures: list[Failure]  # since the last Sync


class Recorded(Message, frozen=True):
    request: Count
    rows: bytes  # as in runtime/events.py
    has_more: bool
    dropped: Count  # since the last Collect
    uncertainty: Count  # of the devices' clocks against the host's, in nanoseconds


class Time(Message, frozen=True):
    request: Count
    now: int  # in nanoseconds, on the clock of the host's events


class Hearing(Message, frozen=True):
    """The engine has heard nothing from a peer for the timeout, or hears it again."""

    peer: Count
    key: Key  # of their channel, from Meet
    is_heard: bool


class Fatal(Message, frozen=True):
    """The engine takes no more commands."""

    failure: Failure


Answer: TypeAlias = Recalled | Synced | Recorded | Time
Reply: TypeAlias = Data | Answer | Hearing | Fatal


class Report(Message, frozen=True):
    credit: Count  # the cost of all batches finished so far
    reply: Reply | None
