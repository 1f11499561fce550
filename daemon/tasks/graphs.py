"""Captured graphs: checked once, cut into segments once, and bound to buffers at each replay."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import astuple

from tgd.daemon.tasks.memory import Allocation, LoadedProgram, Region
from tgd.daemon.tasks.scheduler import Resource
from tgd.runtime import dtypes
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import ProtocolError
from tgd.runtime.expr import MAX_DEPTH, Expr, is_within, length
from tgd.runtime.items import Symbol, check_launch
from tgd.runtime.wire.base import Failure
from tgd.runtime.wire.commands import Capture, Copy, Exchange, Launch, Receive, Replay, Send, Step

_MAX_SCALAR = 1024
_LONG = 16  # steps, whose arguments take longer to set than a task does to run


class ReceiveBarrier(NamedTuple):
    """It holds a batch back until all that the replay receives before it has arrived, or has failed to."""

    arrivals: slice  # those since the device's last batch with a barrier
    turn: Resource  # which keeps those batches in order


class KernelBatch:
    """Consecutive steps for one device's compute queue, which are ordered against other work as one."""

    def __init__(
        self, device: int, first: int, steps: list[Launch | Copy], programs: Mapping[int, LoadedProgram]
    ) -> None:
        self.device = device
        self.first = first  # the position of its first step in the graph
        self.steps = steps
        self.programs = {step.program: programs[step.program] for step in steps if isinstance(step, Launch)}
        self.writes = list({slot for step in steps for slot in writes(step)})
        self.slots = list({slot for step in steps for slot in reads(step)}.union(self.writes))
        self.only_reads = list(set(self.slots).difference(self.writes))
        self.launches = sum(isinstance(step, Launch) for step in steps)
        self.is_checked = False  # whether the driver has accepted every step once
        self.prepared: Any = None  # the back end's own form of it
        self.arguments: Resource | None = None  # of its kernels, if a task of its own sets them ahead of time
        self.barrier: ReceiveBarrier | None = None  # if it overwrites a guarded slot


# One task of each replay. A Copy here is between devices.
Segment: TypeAlias = KernelBatch | Copy | Send | Receive | Exchange


@dataclass(slots=True)
class BoundReplay:
    """One replay of a graph: its buffers, by slot, and the command that has its variables."""

    allocations: Sequence[Allocation]
    offsets: Sequence[int]
    sizes: Sequence[int]
    command: Replay
    guarded: frozenset[int]
    frame: Any = None  # the back end's own form of it
    arrivals: list[Resource] = field(default_factory=list)  # one for each step that receives, if it is guarded
    loss: Failure | None = None  # of a host. A guarded replay does nothing more once it has seen one

    def note_loss(self, failure: Failure | None) -> None:
        if failure and failure.is_loss:
            self.loss = self.loss or failure

    def covered(self, slot: int, size: Expr | None = None) -> Region:
        """The region that a write makes valid. If its length varies, that is the whole slot: the rest is unused."""
        return Region(self.allocations[slot], self.offsets[slot], size if isinstance(size, int) else self.sizes[slot])

    def region(self, slot: int, size: Expr) -> Region:
        try:
            return Region(
                self.allocations[slot], self.offsets[slot], length(size, self.command.values, self.sizes[slot])
            )
        except ValueError as error:
            raise ProtocolError(str(error)) from None


class Graph:
    """This host's steps of a captured graph."""

    def __init__(
        self, capture: Capture, devices: Mapping[int, DeviceInfo], find_program: Callable[[int], LoadedProgram]
    ) -> None:
        if any(device not in devices for device, _ in capture.slots):
            raise ProtocolError("a slot is on a device that does not exist")
        self._devices = [device for device, _ in capture.slots]
        self._sizes = [size for _, size in capture.slots]
        self._guarded: frozenset[int] = frozenset()
        self._handles = [-1] * len(capture.slots)
        self._offsets = [0] * len(capture.slots)
        self._programs = {s.program: find_program(s.program) for s in capture.steps if isinstance(s, Launch)}
        for step in capture.steps:
            self._check(step, devices)
        self.segments = self._cut(capture.steps)
        if any(isinstance(step, Receive | Exchange) for step in capture.steps):  # there is time while others work
            for _, segment in self.segments:
                if isinstance(segment, KernelBatch) and len(segment.steps) >= _LONG:
                    segment.arguments = Resource()

    def guard(self, slots: Sequence[int]) -> None:
        if self._guarded or any(slot >= len(self._sizes) for slot in slots):
            raise ProtocolError("a graph is guarded twice, or in a slot that it does not have")
        self._guarded, received = frozenset(slots), 0
        latest: dict[int, ReceiveBarrier] = {}
        for _, segment in self.segments:
            received += isinstance(segment, Receive | Exchange)
            if isinstance(segment, KernelBatch) and not self._guarded.isdisjoint(segment.writes):
                before = latest.get(segment.device) or ReceiveBarrier(slice(0), Resource())
                segment.barrier = latest[segment.device] = ReceiveBarrier(
                    slice(before.arrivals.stop, received), before.turn
                )

    def bind(self, command: Replay, buffers: Mapping[int, Allocation]) -> BoundReplay:
        try:
            if command.bindings:
                self._offsets = list(self._offsets)  # earlier replays may still be waiting with the old ones
            for slot, handle, offset in command.bindings:
                buffer = buffers[handle]
                if buffer.device != self._devices[slot] or offset + self._sizes[slot] > buffer.size:
                    raise ProtocolError(f"buffer {handle} does not fit slot {slot} of graph {command.handle}")
                self._handles[slot], self._offsets[slot] = handle, offset
            return BoundReplay(
                list(map(buffers.__getitem__, self._handles)), self._offsets, self._sizes, command, self._guarded
            )
        except LookupError:
            raise ProtocolError(f"graph {command.handle} is replayed with an unknown slot or buffer") from None

    def _check(self, step: Step, devices: Mapping[int, DeviceInfo]) -> None:
        if any(slot >= len(self._sizes) for slot in (*reads(step), *writes(step))):
            raise ProtocolError("a step names a slot that its graph does not have")
        if not all(is_within(expr, MAX_DEPTH) for expr in _expressions(step)):
            raise ProtocolError(f"a size nests more than {MAX_DEPTH} deep")
        if isinstance(step, Exchange):
            _check_exchange(step)
        if not isinstance(step, Launch):
            return
        if not (step.name.isascii() and step.name.isidentifier()):
            raise ProtocolError(f"{step.name!r} is not a kernel's name")
        slots = {arg for arg in step.args if isinstance(arg, int)}
        if slots != {*step.reads, *step.writes}:
            raise ProtocolError(f"kernel {step.name} does not read or write exactly its arguments")
        if any(self._devices[slot] != self._programs[step.program].device for slot in slots):
            raise ProtocolError(f"kernel {step.name} takes a buffer of another device")
        try:
            check_launch(devices[self._programs[step.program].device], step.name, step.global_size, step.local_size)
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        if any(isinstance(arg, bytes) and not 0 < len(arg) <= _MAX_SCALAR for arg in step.args):
            raise ProtocolError(f"kernel {step.name} has a scalar that is empty, or longer than {_MAX_SCALAR} bytes")
        if any(isinstance(arg, Symbol) and arg.dtype not in dtypes.BY_NAME for arg in step.args):
            raise ProtocolError(f"kernel {step.name} has an argument of an unknown type")

    def _queue(self, step: Step) -> int | None:
        """The device whose compute queue runs the step, if one does."""
        if isinstance(step, Launch):
            return self._programs[step.program].device
        if isinstance(step, Copy) and self._devices[step.dst] == self._devices[step.src]:
            return self._devices[step.dst]
        return None

    def _cut(self, steps: list[Step]) -> list[tuple[int, Segment]]:
        """A batch ends at a step whose result leaves the device, so that it can leave while later kernels run.

        One also ends before a step that needs what has arrived, so that the earlier kernels don't wait for that.
        """
        leaving: set[int] = set()
        ends_batch = [False] * len(steps)
        for position in reversed(range(len(steps))):
            step = steps[position]
            ends_batch[position] = not leaving.isdisjoint(writes(step))
            leaving.difference_update(writes(step))
            if self._queue(step) is None:
                leaving.update(reads(step))
        arrived: set[int] = set()
        for position, step in enumerate(steps):
            if self._queue(step) is None:
                arrived.update(writes(step))
            elif not arrived.isdisjoint(reads(step)):
                arrived.difference_update(reads(step))
                ends_batch[position - 1] = True
        segments: list[tuple[int, Segment]] = []  # each with its position
        gathered: list[Launch | Copy] = []
        for position, step in enumerate(steps):
            if (device := self._queue(step)) is None:
                assert not isinstance(step, Launch)
                segments.append((position, step))
                continue
            assert isinstance(step, Launch | Copy)
            gathered.append(step)
            if ends_batch[position] or position + 1 == len(steps) or self._queue(steps[position + 1]) != device:
                segments.append((position, KernelBatch(device, position + 1 - len(gathered), gathered, self._programs)))
                gathered = []
        return segments


def _check_exchange(step: Exchange) -> None:
    name, combiner, dtype, blocks = astuple(step.collective)
    if dtype not in dtypes.BY_NAME or (dtypes.BY_NAME[dtype].is_float and combiner.startswith("bitwise")):
        raise ProtocolError(f"a collective cannot combine {dtype!r} by {combiner}")
    if step.rank >= len(step.peers) or len(set(step.peers)) < len(step.peers):
        raise ProtocolError("a collective names a host twice, or lacks this one")
    if name == "all_reduce":
        is_whole = not blocks
    elif name == "all_to_all":
        row = len(step.peers) * dtypes.BY_NAME[dtype].itemsize
        is_whole = not blocks and step.algorithm == "direct" and isinstance(step.size, int) and not step.size % row
    else:
        is_whole = len(blocks) == len(step.peers) and min(blocks) >= 0 and step.algorithm != "direct"
    if not is_whole or (blocks and sum(blocks) * dtypes.BY_NAME[dtype].itemsize != step.size):
        raise ProtocolError(f"the blocks of a {name} do not fit its hosts, its size or its algorithm")


def _expressions(step: Step) -> Sequence[Expr]:
    if isinstance(step, Launch):
        return [*step.global_size, *(arg.value for arg in step.args if isinstance(arg, Symbol))]
    return [step.size]


def reads(step: Step) -> Sequence[int]:
    return step.reads if isinstance(step, Launch) else () if isinstance(step, Receive) else (step.src,)


def writes(step: Step) -> Sequence[int]:
    return step.writes if isinstance(step, Launch) else () if isinstance(step, Send) else (step.dst,)
