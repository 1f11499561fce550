"""Graphs: schedules that are stored on their hosts, and replayed with one message to each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any, NoReturn

from tgd.client.cluster.connections.engine import EngineConnection
from tgd.client.cluster.connections.pool import ConnectionPool
from tgd.client.cluster.device import Device
from tgd.client.cluster.events.replays import StepInfo, StepInfos
from tgd.client.cluster.events.spans import spanned
from tgd.client.cluster.host_graph import HostGraph, Resolved, UnchangingBindings
from tgd.client.cluster.routes import route
from tgd.runtime.buffer import Buffer, Program
from tgd.runtime.collectives import Collective
from tgd.runtime.expr import Expr, Symbolic, Values, Var, as_expr, evaluate, length
from tgd.runtime.items import ExecItem
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire.base import CHUNK, INLINE, MAX_FRAME, MAX_STEPS
from tgd.runtime.wire.codec import encode

_MAX_CAPTURE = MAX_FRAME - 4 * CHUNK  # its first replay goes in the same batch
_MAX_PREFETCHES = 512
_TASK_BYTES = 1024


class Graph:
    """A schedule that `Cluster.capture` has stored on its hosts, so that `replay` runs it with one message to each.

    `items` is the schedule, `buffers` the buffers that it uses, and `variables` the names of its variables. The graph
    keeps those buffers alive.
    """

    def __init__(self, pool: ConnectionPool, items: Iterable[ExecItem], guarded: Set[Buffer] = frozenset()) -> None:
        """A replay that a host's loss cuts short leaves the `guarded` buffers valid, and as they were."""
        self._hosts: dict[EngineConnection, HostGraph] = {}
        self._pool = pool
        self._handle = next(pool.handles)
        self._replays = 0
        self._variables: set[Var] = set()
        self._lengths: set[tuple[Expr, int]] = set()  # that vary, with their limits
        self._grids: set[Expr] = set()
        self._pairs: set[tuple[int, int]] = set()  # of hosts that exchange data
        self._stored_on: list[EngineConnection] = []
        self.items = tuple(items)
        for index, item in enumerate(self.items):
            if not isinstance(item, ExecItem):
                raise TypeError(f"item {index} of the schedule is a {type(item).__name__}, not an ExecItem")
        for index, item in enumerate(self.items):
            self._add(index, item)
        captures = {connection: self._capture(host) for connection, host in self._hosts.items()}
        with pool.lock_with_credit(*self._hosts):
            pool.monitor.introduce(self._pairs)
            for connection, (capture, size) in captures.items():
                connection.add(capture, size)
                self._stored_on.append(connection)
                if guarded:
                    self._hosts[connection].guard(self._handle, guarded)
            pool.monitor.has_guards |= bool(guarded)
        used = [buffer for host in self._hosts.values() for buffer in host.slots]
        self.buffers = frozenset(used) | {buffer.base for buffer in used if buffer.base}
        self.variables = frozenset(variable.name for variable in self._variables)

    @spanned("schedule", mark="replay")
    def replay(
        self,
        buffers: Mapping[Buffer, Buffer] | None = None,
        variables: Mapping[Any, int | float] | None = None,
        prefetch: Iterable[Buffer] = (),
    ) -> None:
        """Runs the graph, and returns without waiting for it.

        `buffers` puts others in the place of captured ones, for this replay alone. `variables` gives the value of
        each, by name or by `Variable`. The contents of small buffers in `prefetch` are sent back at once, which
        saves their `read()` a message.
        """
        bindings = buffers or {}
        self._check_bindings(bindings)
        self._replay(bindings, variables or {}, prefetch)

    def _replay(
        self,
        bindings: Mapping[Buffer, Buffer],
        variables: Mapping[Any, int | float],
        prefetch: Iterable[Buffer],
        unchanging: UnchangingBindings | None = None,
    ) -> None:
        """For bindings that are known to fit. Any that the graph does not use are passed over."""
        values, pool, hosts = self._check_values(variables), self._pool, self._hosts
        wanted = [(buffer, buffer.handle) for buffer in prefetch if buffer.size <= INLINE][:_MAX_PREFETCHES]
        with pool.lock_with_credit(*hosts):
            resolved = self._resolve(bindings, unchanging)
            pool.monitor.introduce(self._pairs)  # anew, if they were cut off from each other
            self._replays += 1
            if replays := pool.replays:
                replays.add(self._handle, self._replays, self._step_infos, values)
            for host, (_, changes) in zip(hosts.values(), resolved):
                host.replay(self._handle, self._replays, changes, values)
            for written, _ in resolved:
                for buffer in written:
                    buffer._version += 1
            if unchanging:
                unchanging.latest = self._handle, self._replays
            for buffer, handle in wanted:
                if (connection := self._device(buffer.device)._connection) in hosts:
                    buffer._prefetched = (
                        (buffer.base or buffer)._version,
                        connection.read(handle, buffer.offset, buffer.size),
                    )
            for connection in hosts:
                connection.flush()

    def _resolve(self, bindings: Mapping[Buffer, Buffer], unchanging: UnchangingBindings | None) -> list[Resolved]:
        """For each host, and perhaps once more for buffers that are only written."""
        hosts = self._hosts.values()
        if unchanging is None:
            return [host.resolve(host.slots, bindings) for host in hosts]
        if unchanging.follows((self._handle, self._replays)):
            resolved = [host.resolve(slots, bindings) for host, slots in zip(hosts, unchanging.other_slots)]
            return [*resolved, (unchanging.written, [])]
        shared = unchanging.buffers
        unchanging.latest = None
        unchanging.other_slots = [
            {b: slot for b, slot in host.slots.items() if (b.base or b) not in shared} for host in hosts
        ]
        written = (b.base or b for host in hosts for b, slot in host.slots.items() if slot in host.written)
        unchanging.written = [shared[buffer].base or shared[buffer] for buffer in written if buffer in shared]
        return [host.resolve(host.slots, shared | dict(bindings)) for host in hosts]

    def _check_bindings(self, bindings: Mapping[Buffer, Buffer]) -> None:
        for old, new in bindings.items():
            if old not in self.buffers:
                raise ValueError(f"cannot replace {old}: the graph does not use it")
            if new.device is not old.device or new.size != old.size:
                raise ValueError(f"cannot put {new} in the place of {old}")

    @functools.cached_property
    def _step_infos(self) -> StepInfos:
        return {
            connection.number: [StepInfo.of(index, self.items[index], connection.name) for index in host.items]
            for connection, host in self._hosts.items()
        }

    def _capture(self, host: HostGraph) -> tuple[wire.Capture, int]:
        """The command and its size, which is exact enough to keep a batch within a frame."""
        slots = [(self._device(buffer.device).index, buffer.size) for buffer in host.slots]
        capture = wire.Capture(self._handle, slots, host.steps)
        size = len(encode(capture)) if len(host.steps) > 256 else 0
        if len(host.steps) > MAX_STEPS or size > _MAX_CAPTURE:
            raise ValueError(
                f"{host.connection.name} cannot take a graph of {len(host.steps)} steps in {size} bytes: the limits "
                f"are {MAX_STEPS} and {_MAX_CAPTURE}. Run it as several graphs"
            )
        return capture, size

    def _check_values(self, given: Mapping[Any, int | float]) -> Values:
        values = {_name(key): _number(value) for key, value in given.items()}
        if unknown := values.keys() - self.variables:
            raise ValueError(f"the graph has no variable {unknown.pop()!r}")
        for variable in self._variables:
            variable.lookup(values)
        for size, limit in self._lengths:
            length(size, values, limit)
        if any(evaluate(size, values) < 0 for size in self._grids):
            raise ValueError(f"a global size is negative for {values}")
        return values

    def _add(self, index: int, item: ExecItem) -> None:
        if item.collective:
            hosts = self._add_collective(index, item, item.collective)
        else:
            hosts = self._add_launch(item, item.program) if item.program else self._add_copy(index, item)
        for host in hosts:
            host.items.append(index)
        for variable in item.variables():
            self._variables.add(variable)
            for host in hosts:
                host.variables.add(variable.name)
        if not isinstance(item.size, int):
            self._lengths.add((item.size, min(item.reads[0].size, item.writes[0].size)))

    def _add_launch(self, item: ExecItem, program: Program) -> set[HostGraph]:
        host = self._host_of(device := self._device(program.device))
        args = [host.argument(arg) for arg in item.args]
        reads, writes = [host.slot(b) for b in item.reads], [host.slot(b, True) for b in item.writes]
        handle = device._build(program, item.origin)
        host.steps.append(wire.Launch(handle, item.name, args, item.global_size, item.local_size, reads, writes))
        self._grids.update(size for size in item.global_size if not isinstance(size, int))
        return {host}

    def _add_copy(self, index: int, item: ExecItem) -> set[HostGraph]:
        [source], [target] = item.reads, item.writes
        first, second = self._host_of(self._device(source.device)), self._host_of(self._device(target.device))
        src, dst = first.slot(source), second.slot(target, True)
        if first is second:
            first.steps.append(wire.Copy(dst, src, item.size))
        else:
            self._pairs.add((first.connection.number, second.connection.number))
            first.steps.append(wire.Send(src, item.size, second.connection.number, index))
            second.steps.append(wire.Receive(dst, item.size, first.connection.number, index))
        # A small transfer is sent at once, so only the receiver's credit bounds how many pile up.
        first.weight += _TASK_BYTES
        second.weight += _TASK_BYTES + min(target.size, INLINE) * (first is not second)
        return {first, second}

    def _add_collective(self, index: int, item: ExecItem, collective: Collective) -> set[HostGraph]:
        devices = [self._device(buffer.device) for buffer in item.reads]
        hosts, peers = list(map(self._host_of, devices)), [device._connection.number for device in devices]
        algorithm, pairs = route(
            collective.name, item.size if isinstance(item.size, int) else item.reads[0].size // 2, devices
        )
        self._pairs |= pairs
        for rank, (host, source, target) in enumerate(zip(hosts, item.reads, item.writes)):
            slots = host.slot(target, True), host.slot(source)
            host.steps.append(wire.Exchange(*slots, item.size, collective, algorithm, peers, rank, index))
            host.weight += _TASK_BYTES
        return set(hosts)

    def _device(self, device: object) -> Device:
        if not isinstance(device, Device) or device._pool is not self._pool:
            raise ValueError(f"{device} belongs to another cluster")
        return device

    def _host_of(self, device: Device) -> HostGraph:
        if device._connection not in self._hosts:
            self._hosts[device._connection] = HostGraph(device._connection)
        return self._hosts[device._connection]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be copied or pickled: capture its items again")

    def __del__(self) -> None:
        for connection in self._stored_on:
            connection.released.append(self._handle)


def _name(key: object) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, Var | Symbolic) and isinstance(expr := as_expr(key), Var):
        return expr.name
    raise TypeError(f"variables are given by name or by Variable, not by {key!r}")


def _number(value: Any) -> int | float:
    number = value if isinstance(value, int | float) else operator.index(value)
    if isinstance(number, int) and not -(1 << 63) <= number < 1 << 64:
        raise ValueError(f"a variable's value has to fit 64 bits, which {number} does not")
    return int(number) if isinstance(number, int) else float(number)
