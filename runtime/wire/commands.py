"""Messages between a client and its engine. The client picks every handle, and never uses one twice."""

from typing import Annotated, TypeAlias

from msgspec import Meta

from tgd.runtime.expr import Expr
from tgd.runtime.items import Symbol
from tgd.runtime.wire.base import Count, Failure, Message

# The steps of a graph. They name buffers by slot: a position in the graph's table of bindings.


class Launch(Message, frozen=True):
    program: Count
    name: str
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


Step: TypeAlias = Launch | Copy | Send | Receive


# Commands.


class Alloc(Message, frozen=True):
    handle: Count
    device: Count
    size: Count
    origin: str = ""


class Free(Message, frozen=True):
    """Drops buffers, programs and graphs."""

    handles: list[Count]


class Write(Message, frozen=True):
    handle: Count
    offset: Count
    data: bytes | None  # None: the frame that follows the batch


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


class Capture(Message, frozen=True):
    handle: Count
    slots: list[tuple[Count, Count]]  # the device and size of each
    steps: list[Step]


class Replay(Message, frozen=True):
    handle: Count
    number: Count
    bindings: list[tuple[Count, Count, Count]]  # slot, buffer and offset, where they differ from the last replay's
    values: dict[str, int | float]


class Sync(Message, frozen=True):
    request: Count
    wait: bool  # for all earlier work


class Meet(Message, frozen=True):
    """Introduces another engine of this client's. Both get the same key, and both dial."""

    peer: Count
    name: str
    address: str
    own_address: str  # that the peer is told to dial
    key: bytes
    timeout: Annotated[float, Meta(gt=0)]


class Forget(Message, frozen=True):
    """The client has lost a peer: fail all transfers with it."""

    peer: Count
    failure: Failure


Command: TypeAlias = Alloc | Free | Write | Read | Build | Capture | Replay | Sync | Meet | Forget


class Attach(Message, frozen=True):
    key: bytes
    name: str  # what the client calls this host, for error messages


class Batch(Message, frozen=True):
    sequence: Count
    acknowledged: Count  # the last report that the client has seen
    commands: list[Command]


class Ping(Message, frozen=True):
    """Asks for a report, even an empty one."""


# Replies.


class Data(Message, frozen=True):
    request: Count
    data: bytes | Failure | None  # None: the frame that follows the report


class Synced(Message, frozen=True):
    request: Count
    kernels: Count
    peer_bytes: Count
    memory_used: list[Count]
    memory_free: list[Count]  # only for a Sync that does not wait, since the supervisor has to be asked
    failures: list[Failure]  # since the last Sync


class Fatal(Message, frozen=True):
    """The engine takes no more commands."""

    failure: Failure


Reply: TypeAlias = Data | Synced | Fatal


class Report(Message, frozen=True):
    sequence: Count
    acknowledged: Count  # the last batch that the engine has seen
    credit: Count  # the cost of all batches finished so far
    reply: Reply | None
