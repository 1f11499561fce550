"""What a daemon asks of a back end. Every failure is one of tgd's own errors, never the driver's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from tgd.runtime.backends.offers import Offer
from tgd.runtime.expr import Expr, Values, evaluate
from tgd.runtime.wire.base import CHUNK
from tgd.runtime.wire.commands import Copy, Launch

Step: TypeAlias = Launch | Copy
Interval: TypeAlias = tuple[int, int]  # a start and an end, on the clock of `time.monotonic_ns`


class Backend(Protocol):
    """The names in a back end's `__init__.py`."""

    ADVICE: str  # what to install if it finds no device

    def discover(self) -> list[Offer]:
        """The devices that the driver lists. They have not been tried."""

    def self_test(self, offer: Offer) -> Offer:
        """Runs a real kernel, and returns the offer with what that has shown. A broken driver may crash here."""

    def open_devices(self, offers: Sequence[Offer]) -> Sequence[Device]:
        """A device for each offer. One that is given twice gets two queues."""


class Memory(ABC):
    """An allocation. Its methods may be called from any thread, and don't wait for the device's queue."""

    __slots__ = ("host",)
    host: memoryview | None  # the contents, if they are in host memory

    @abstractmethod
    def store(self, offset: int, data: memoryview) -> None: ...

    @abstractmethod
    def load(self, offset: int, size: int) -> memoryview:
        """The contents. Host memory is not copied, so they change with the next write."""

    def copy_from(self, offset: int, source: Memory, source_offset: int, size: int) -> None:
        """Copies from another device of this host, which may be of another back end."""
        step = CHUNK if self.host is not None else 16 * CHUNK  # a store in host memory holds up other threads
        for done in range(0, size, step):
            self.store(offset + done, source.load(source_offset + done, min(step, size - done)))


class Frame(NamedTuple):
    """What one replay runs on: the memory behind each slot, and the values of the variables."""

    memories: Sequence[Any]  # each a Memory of its slot's device
    offsets: Sequence[int]
    sizes: Sequence[int]
    values: Values  # an object of this frame's own


Module: TypeAlias = Any  # a built program, in the back end's own form


class Fence(ABC):
    """The end of some steps on a device's queue, and so of all earlier ones."""

    __slots__ = ()

    @abstractmethod
    def is_done(self) -> bool:
        """Whether they have ended, well or badly."""

    @abstractmethod
    def wait(self) -> None:
        """Returns once they have ended, and raises if that was badly."""

    @abstractmethod
    def signal(self, descriptor: int) -> None:
        """Has a byte written to a non-blocking pipe once they have ended, so that the caller can sleep on that."""


class Times(NamedTuple):
    intervals: list[Sequence[Interval | None]]  # for each fence, those of its steps. None: it had nothing to do
    uncertainty: int  # in nanoseconds


class Executable(ABC):
    """Steps that are ready to run many times."""

    @abstractmethod
    def bind(self, frame: Frame) -> None:
        """Does the part of `launch` that need not wait for earlier work. To call it is optional."""

    @abstractmethod
    def launch(self, frame: Frame) -> Fence:
        """Puts the steps on the queue, and keeps the frame's memory alive until they have ended."""


class Device(ABC):
    """A device with one queue, which runs in order. `build` is called from a thread of its own."""

    poll_seconds = 0.0  # for how long it is quicker to poll a fence than to be signalled

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abstractmethod
    def build(self, source: str, format: str) -> Module: ...

    @abstractmethod
    def launch(self, step: Step, modules: Mapping[int, Module], frame: Frame) -> Fence:
        """Checks one step, and puts it on the queue."""

    @abstractmethod
    def prepare(self, steps: Sequence[Step], modules: Mapping[int, Module]) -> Executable:
        """For steps that `launch` has accepted."""

    @abstractmethod
    def flush(self) -> Fence | None:
        """Sees that all of the queue gets under way, and returns its end. None if it was never used."""

    @abstractmethod
    def set_profiling(self, is_on: bool) -> None:
        """Whether the steps that are launched from now on are timed."""

    @abstractmethod
    def times(self, fences: Sequence[Any]) -> Times:
        """Of launches that were timed, have ended, and were made within about a second of each other."""

    def warm_up(self) -> None:  # noqa: B027
        """Does what would slow the first client down. A spare engine calls it while it waits for one."""


def grid_of(sizes: Sequence[Expr], values: Values) -> tuple[int, ...]:
    """A launch's global size, or () if there is nothing to launch."""
    grid = tuple([evaluate(size, values) for size in sizes])
    if min(grid) < 0:
        raise ValueError(f"the global size {grid} is negative")
    return grid if all(grid) else ()
