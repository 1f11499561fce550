"""One host's steps of a graph. Steps name buffers by slot, and each replay binds buffers to the slots."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import TypeAlias

from tgd.client.cluster.connections.engine import EngineConnection
from tgd.runtime.buffer import Buffer
from tgd.runtime.expr import Values
from tgd.runtime.items import Argument, Symbol, rebound
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire.base import WINDOW

_HANDLE = operator.attrgetter("_handle")

# The buffers that are written, and the slot, handle and offset of each binding that differs from the host's.
Resolved: TypeAlias = tuple[list[Buffer], list[tuple[int, int, int]]]


class HostGraph:
    def __init__(self, connection: EngineConnection) -> None:
        self.connection = connection
        self.slots: dict[Buffer, int] = {}
        self.steps: list[wire.Step] = []
        self.items: list[int] = []  # the position in the graph of each step's item
        self.weight = 0  # what the engine may have to hold for a replay that waits
        self.written: set[int] = set()
        self.arguments: set[int] = set()  # slots that are kernel arguments
        self.variables: set[str] = set()  # by name
        # Each slot's handle and offset, as the host has them.
        self.bound: defaultdict[int, tuple[int, ...]] = defaultdict(tuple)

    def slot(self, buffer: Buffer, is_written: bool = False) -> int:
        number = self.slots.setdefault(buffer, len(self.slots))
        if is_written:
            self.written.add(number)
        return number

    def argument(self, arg: Argument) -> int | bytes | Symbol:
        if isinstance(arg, Buffer):
            self.arguments.add(number := self.slot(arg))
            return number
        return arg if isinstance(arg, Symbol) else arg.tobytes()

    def guard(self, handle: int, buffers: Set[Buffer]) -> None:
        slots = [slot for buffer, slot in self.slots.items() if (buffer.base or buffer) in buffers]
        if slots and self.connection.devices[0].takes_guard:
            self.connection.add(wire.Guard(handle, slots))

    def resolve(self, slots: Mapping[Buffer, int], bindings: Mapping[Buffer, Buffer]) -> Resolved:
        """Finds the buffers for these slots, and changes nothing."""
        written, changes = [], []
        for captured, slot in slots.items():
            buffer = bindings.get(captured) or rebound(captured, bindings)
            if slot in self.written:
                written.append(buffer.base or buffer)
            if buffer.base is None and self.bound[slot] == (buffer._handle, 0):
                continue
            if slot in self.arguments and buffer.offset % (alignment := buffer.device.info.alignment):
                raise ValueError(
                    f"on {buffer.device}, a kernel takes a view only at a multiple of {alignment}, not {buffer.offset}"
                )
            if self.bound[slot] != (buffer.handle, buffer.offset):
                changes.append((slot, buffer.handle, buffer.offset))
        return written, changes

    def replay(self, handle: int, number: int, changes: list[tuple[int, int, int]], values: Values) -> None:
        for slot, *place in changes:
            self.bound[slot] = tuple(place)
        self.connection.add(
            wire.Replay(
                handle, number, changes, {name: values[name] for name in self.variables}, min(self.weight, WINDOW)
            )
        )


class UnchangingBindings:
    """Bindings that a run of replays share, such as a model's weights. Only the first replay looks at each."""

    def __init__(self, buffers: dict[Buffer, Buffer]) -> None:
        self.buffers = buffers
        self.latest: tuple[int, int] | None = None  # the graph and the number of the last replay that had them
        self.other_slots: list[dict[Buffer, int]] = []  # for each host of that graph
        self.written: list[Buffer] = []
        self._owners = [buffer.base or buffer for buffer in buffers.values()]

    def follows(self, replay: tuple[int, int]) -> bool:
        """Whether the hosts have them from that replay, and none has been freed."""
        return self.latest == replay and None not in map(_HANDLE, self._owners)
