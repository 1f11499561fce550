"""One client's state in its engine: handles, credit, and the tasks that its commands become."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, assert_never

from tgd.daemon.tasks import compute
from tgd.daemon.tasks.actions import DeviceAction, NetworkAction, SendToClient, Synchronize, WaitForPeer
from tgd.daemon.tasks.events import Place
from tgd.daemon.tasks.graphs import BoundReplay, Graph, KernelBatch, Segment
from tgd.daemon.tasks.ledger import Ledger
from tgd.daemon.tasks.memory import Allocation, Block, LoadedProgram, Region
from tgd.daemon.tasks.profile import Profile
from tgd.daemon.tasks.scheduler import Resource, Scheduler, Task, Work
from tgd.daemon.transfers import collectives, guards
from tgd.daemon.transfers.tasks import PeerTransfers
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import Error, OutOfMemory, ProtocolError
from tgd.runtime.events import Kind
from tgd.runtime.memory_pool import Allowance, MemoryPool
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire.base import (
    CHUNK,
    INLINE,
    MAX_HANDLES,
    MAX_ORIGINS,
    MAX_PEERS,
    MAX_QUEUED,
    MAX_TASKS,
    WINDOW,
    Failure,
)
from tgd.runtime.wire.peers import Chunk, Grant

T = TypeVar("T")


class Session:
    """Feed it with the `on_` methods and `complete`, then carry out what `actions` yields."""

    def __init__(
        self,
        host: str,
        devices: Sequence[DeviceInfo],
        allocate: Callable[[int, int], Any],
        claim: Callable[[int, int], Allowance],
    ) -> None:
        """`allocate` gives the driver's memory and `claim` the right to it, each for a device and a size."""

        def new_block(device: int, size: int) -> Block:
            return Block(allocate(device, size))

        self._devices = dict(enumerate(devices))
        self._pools = [
            MemoryPool(info, partial(new_block, number), partial(claim, number)) for number, info in enumerate(devices)
        ]
        self.ledger = Ledger(host)
        self._scheduler = Scheduler()
        self._profile = Profile(self.reply)
        self._outbox: deque[NetworkAction] = deque()
        self._buffers: dict[int, Allocation] = {}
        self._programs: dict[int, LoadedProgram] = {}
        self._graphs: dict[int, Graph] = {}
        self._origins: dict[int, str] = {}
        self._peers: dict[int, PeerTransfers] = {}
        self._collective_turn = Resource()
        self._spent = self._credit = self._credit_reported = 0
        self._fatal: wire.Fatal | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.unfinished) and not self._fatal

    def memory_used(self) -> list[int]:
        return [pool.used for pool in self._pools]

    def on_batch(self, batch: wire.Batch, payload: memoryview | None) -> None:
        if self._fatal:
            return
        self._spent += (cost := batch.cost(payload))
        try:
            if self._spent - self._credit > MAX_QUEUED:
                raise ProtocolError(f"the client has overrun its credit, with more than {MAX_QUEUED} bytes queued")
            tasks = [task for command in batch.commands for task in self._apply(command, payload)]
        except ProtocolError as error:
            self.abort(error)
            return
        self._refund_after(tasks, cost)

    def on_peer(self, peer: int, body: Chunk | Grant, payload: memoryview | None) -> None:
        try:
            if not self._fatal:
                self._peers[peer].deliver(body, payload)
        except ProtocolError as error:
            self.abort(error)

    def reply(self, reply: wire.Reply | None, payload: memoryview | None = None) -> None:
        self._credit_reported = self._credit
        self._outbox.append(SendToClient(wire.Report(self._credit, reply), payload))

    def trim(self) -> None:
        for pool in self._pools:
            pool.trim()

    def complete(self, task: Task, result: object = None) -> None:
        """Gives a task the result of its action, or the Error that it ended in."""
        self._scheduler.runnable.append((task, result))

    def abort(self, error: Error) -> None:
        """Ends the session, and tells the client why."""
        if not self._fatal:
            text = f"was sent a bad message: {error}" if isinstance(error, ProtocolError) else str(error)
            self._fatal = wire.Fatal(self.ledger.fail(type(error)(text)))
            self.reply(self._fatal)

    def actions(self) -> Iterator[NetworkAction | tuple[Task, DeviceAction]]:
        scheduler, outbox = self._scheduler, self._outbox
        while True:
            while outbox:
                yield outbox.popleft()
            if self._fatal or not scheduler.runnable:
                scheduler.clean_up()
                return
            try:
                task, action = scheduler.step()
            except Error as error:
                self.abort(error)
                continue
            if isinstance(action, WaitForPeer):
                action.listeners[action.transfer] = task
            elif action is not None:
                if isinstance(action, Synchronize):
                    scheduler.mark_queued(task)
                yield task, action

    def _apply(self, command: wire.Command, payload: memoryview | None) -> list[Task]:
        """Changes the handles at once, and returns the tasks that will do the rest."""
        tasks: list[Task] = []
        match command:
            case wire.Replay():
                graph = _find(self._graphs, command.handle, "graph")
                replay = graph.bind(command, self._buffers)
                tasks = [
                    task for position, segment in graph.segments for task in self._tasks_for(position, segment, replay)
                ]
            case wire.Read():
                source = self._region(command.handle, command.offset, command.size)
                tasks = [self._task(self._read(command.request, source), Kind.DOWNLOAD, source=source)]
            case wire.Alloc():
                self._buffers[self._unused(command.handle)] = self._allocate(
                    command.device, command.size, self._origin(command.origin)
                )
            case wire.Free():
                for handle in command.handles:
                    self._free(handle)
            case wire.Write():
                data = payload if command.data is None else memoryview(command.data)
                if data is None:
                    raise ProtocolError("a write came without its data")
                target = self._region(command.handle, command.offset, len(data))
                tasks = [self._task(compute.write(self.ledger, target, data), Kind.UPLOAD, target)]
                if command.is_kept:  # the disk need not wait for the buffer, so it overlaps with earlier writes
                    tasks[0].reads = [Resource()]
                    tasks.insert(0, Task(compute.cache(data), writes=tasks[0].reads))
            case wire.Recall():
                target = self._region(command.handle, command.offset, command.size)
                tasks = [self._task(self._recall(command, target), Kind.UPLOAD, target)]
            case wire.Locate():
                _find(self._buffers, command.handle, "buffer").location = command.location
            case wire.Keep():
                buffer = _find(self._buffers, command.handle, "buffer")
                tasks = [Task(compute.keep(self.ledger, buffer), reads=[buffer.block])]
            case wire.Build():
                if command.format not in _find(self._devices, command.device, "device").formats:
                    raise ProtocolError(f"device {command.device} takes no programs in {command.format!r}")
                program = self._programs[self._unused(command.handle)] = LoadedProgram(command.device)
                work = compute.build(self.ledger, program, command.source, command.format, command.origin)
                tasks = [Task(self._profile.timed(work, Kind.BUILD, command.device, 0), writes=[program])]
            case wire.Capture():
                graph = Graph(command, self._devices, lambda handle: _find(self._programs, handle, "program"))
                self._graphs[self._unused(command.handle)] = graph
            case wire.Guard():
                _find(self._graphs, command.handle, "graph").guard(command.slots)
            case wire.Sync():
                tasks = [Task(self._synced(command))]
                self._scheduler.add(tasks[0], after=self._scheduler.unfinished if command.wait else ())
                return tasks
            case wire.Meet():
                if command.peer >= MAX_PEERS or (command.peer in self._peers and not self._peers[command.peer].is_lost):
                    raise ProtocolError(f"peer {command.peer} is introduced twice, or is past the limit of {MAX_PEERS}")
                self._peers[command.peer] = PeerTransfers(command.peer, self.ledger, self._outbox.append, self.complete)
                self._outbox.append(command)
            case wire.Forget():
                if not (peer := _find(self._peers, command.peer, "peer")).is_lost:
                    peer.lose(command.failure)
                    self._outbox.append(command)
            case wire.Record() | wire.Collect() | wire.Clock():
                tasks = [Task(self._profile.apply(command, self.memory_used()))]
            case _:
                assert_never(command)
        for task in tasks:
            self._scheduler.add(task)
        if len(self._scheduler.unfinished) > MAX_TASKS:
            raise ProtocolError(f"more than {MAX_TASKS} tasks are unfinished")
        return tasks

    def _tasks_for(self, position: int, segment: Segment, replay: BoundReplay) -> list[Task]:
        if isinstance(segment, wire.Exchange):
            return [self._exchange(position, segment, replay)]
        if not isinstance(segment, KernelBatch):
            return [self._transfer(position, segment, replay)]
        allocations = replay.allocations
        reads = [*[allocations[slot].block for slot in segment.only_reads], *segment.programs.values()]
        writes: list[Resource] = [allocations[slot].block for slot in segment.writes]
        if segment.barrier:
            reads += replay.arrivals[segment.barrier.arrivals]
            writes.append(segment.barrier.turn)
        task = Task(compute.run_batch(self.ledger, segment, replay), reads, writes, segment.device)
        if not segment.arguments:
            return [task]
        reads.append(segment.arguments)
        return [
            Task(compute.set_arguments(self.ledger, segment, replay), (), [segment.arguments], segment.device),
            task,
        ]

    def _transfer(self, position: int, segment: wire.Copy | wire.Send | wire.Receive, replay: BoundReplay) -> Task:
        place = replay.command.handle, replay.command.number, position
        if isinstance(segment, wire.Copy):
            target, source = replay.region(segment.dst, segment.size), replay.region(segment.src, segment.size)
            move = partial(compute.move, self.ledger, target, covered=replay.covered(segment.dst, segment.size))
            return self._task(guards.guarded_copy(replay, source, move), Kind.MOVE, target, source, place)
        peer, transfer = _find(self._peers, segment.peer, "peer"), (*place[:2], segment.index)
        if isinstance(segment, wire.Send):
            source = replay.region(segment.src, segment.size)
            return self._task(
                guards.guarded_copy(replay, source, partial(peer.send, transfer)), Kind.SEND, None, source, place
            )
        target = replay.region(segment.dst, segment.size)
        work = peer.receive(transfer, target, replay.covered(segment.dst, segment.size))
        task = self._task(work, Kind.RECEIVE, target, None, place)
        return guards.guarded_receive(replay, task, target) if replay.guarded else task

    def _exchange(self, position: int, step: wire.Exchange, replay: BoundReplay) -> Task:
        read, written = collectives.sizes_of(step)
        source, target = replay.region(step.src, read), replay.region(step.dst, written)
        peers = {rank: _find(self._peers, step.peers[rank], "peer") for rank in collectives.partners_of(step)}
        graph, covered = (replay.command.handle, replay.command.number), replay.covered(step.dst, written)
        tally = self._profile.tally(target.allocation.device, (*graph, position))
        part = collectives.Part(self.ledger, step, (*graph, step.index), peers, target, covered, tally)
        writes = [target.allocation.block, self._collective_turn]
        task = Task(guards.guarded_copy(replay, source, part.run), [source.allocation.block], writes)
        return guards.guarded_receive(replay, task, target) if replay.guarded else task

    def _task(
        self,
        work: Work,
        kind: Kind,
        target: Region | None = None,
        source: Region | None = None,
        place: Place = (0, 0, 0),
    ) -> Task:
        """A task that moves data."""
        region = target or source
        assert region
        work = self._profile.timed(work, kind, region.allocation.device, region.size, place)
        return Task(work, [source.allocation.block] if source else (), [target.allocation.block] if target else ())

    def _origin(self, origin: str | int) -> str:
        if isinstance(origin, int):
            return _find(self._origins, origin, "origin")
        if len(self._origins) < MAX_ORIGINS:
            self._origins[len(self._origins)] = origin
        return origin

    def _allocate(self, device: int, size: int, origin: str) -> Allocation:
        _find(self._devices, device, "device")
        try:
            block = self._pools[device].allocate(size, origin)
        except OutOfMemory as error:
            return Allocation(device, size, Block(None), self.ledger.fail(error, device))
        self._profile.note_memory(device, self._pools[device].used)
        return Allocation(device, size, block)

    def _free(self, handle: int) -> None:
        if buffer := self._buffers.pop(handle, None):
            if buffer.block.memory is not None:
                self._pools[buffer.device].release(buffer.block, buffer.size)
                self._profile.note_memory(buffer.device, self._pools[buffer.device].used)
        elif not (self._programs.pop(handle, None) or self._graphs.pop(handle, None)):
            raise ProtocolError(f"there is no handle {handle} to free")

    def _unused(self, handle: int) -> int:
        if handle in self._buffers or handle in self._programs or handle in self._graphs:
            raise ProtocolError(f"handle {handle} is in use")
        if len(self._buffers) + len(self._programs) + len(self._graphs) >= MAX_HANDLES:
            raise ProtocolError(f"a session has at most {MAX_HANDLES} buffers, programs and graphs")
        return handle

    def _region(self, handle: int, offset: int, size: int) -> Region:
        buffer = _find(self._buffers, handle, "buffer")
        if size > CHUNK:
            raise ProtocolError(f"a read or write of {size} bytes is past the limit of {CHUNK}")
        if offset + size > buffer.size:
            raise ProtocolError(f"{size} bytes at offset {offset} are past the end of buffer {handle}")
        return Region(buffer, offset, size)

    def _read(self, request: int, source: Region) -> Work:
        data = yield from compute.load(self.ledger, source)
        if isinstance(data, Failure):
            self.reply(wire.Data(request, data))
        elif len(data) <= INLINE:
            self.reply(wire.Data(request, bytes(data)))
        else:
            # Not copied: the client waits for a large read, so it sends nothing that writes the source meanwhile.
            self.reply(wire.Data(request, None), data)

    def _recall(self, recall: wire.Recall, target: Region) -> Work:
        self.reply(wire.Recalled(recall.request, (yield from compute.recall(self.ledger, target, recall.digest))))

    def _synced(self, sync: wire.Sync) -> Work:
        ledger = self.ledger
        failures, ledger.failures = ledger.failures, []
        free = [] if sync.wait else [pool.available() for pool in self._pools]
        self.reply(wire.Synced(sync.request, ledger.kernels, ledger.peer_bytes, self.memory_used(), free, failures))
        yield from ()

    def _refund_after(self, tasks: list[Task], cost: int) -> None:
        """Returns a batch's cost once its tasks are done. Credit rides on replies, unless much of it piles up."""
        remaining = len(tasks) + 1

        def count_down() -> None:
            nonlocal remaining
            remaining -= 1
            if not remaining:
                self._credit += cost
                if self._credit - self._credit_reported >= WINDOW // 4:
                    self.reply(None)

        for task in tasks:
            task.on_done = count_down
        count_down()


def _find(table: Mapping[int, T], number: int, what: str) -> T:
    if number not in table:
        raise ProtocolError(f"there is no {what} {number}")
    return table[number]
