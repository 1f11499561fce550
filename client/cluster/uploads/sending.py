"""Keeps every host's queue fed, from one thread. A slow host holds up only the tensors that it shares with others."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cache, partial

from blake3 import blake3

from tgd.client.cluster.connections.engine import EngineConnection
from tgd.client.cluster.connections.pool import ConnectionPool
from tgd.client.cluster.device import Device
from tgd.client.cluster.uploads.forwarding import Replicas
from tgd.client.cluster.uploads.host_queue import HostQueue, Piece, is_worth_asking
from tgd.client.cluster.uploads.parts import Block, OnSent, Part, Upload, connection_of, device_of, split, whole
from tgd.runtime.buffer import Buffer
from tgd.runtime.files.views import Readable
from tgd.runtime.wire.base import CHUNK, WINDOW
from tgd.runtime.wire.codec import encode
from tgd.runtime.wire.commands import Locate
from tgd.runtime.wire.locating import location_of

# Bytes on their way to one host, at least and at most, and to all of them. The client holds these in its memory.
_LEAST_WINDOW, _MOST_WINDOW, _ALL_WINDOWS = 4 << 20, 16 << 20, 128 << 20


def send_all(uploads: Sequence[Upload], on_sent: OnSent | None = None) -> list[tuple[Buffer, ...]]:
    """Returns each upload's buffers, on devices of one cluster. The last of their data may still be on its way."""
    pool = uploads[0].devices[0]._pool
    hosts = {device._connection for upload in uploads for device in upload.devices}
    sender, replicated = _Sender(pool, len(hosts), on_sent), []
    all_replicated = sum(upload.contents.size for upload in uploads if upload.is_replicated)
    # A large one that has no room is refused before anything is sent. The rest get their memory while the link is busy.
    allocated = {at: upload.allocate() for at, upload in enumerate(uploads) if not 0 < upload.contents.size <= WINDOW}

    def start(at: int) -> None:
        upload, size = uploads[at], uploads[at].contents.size
        buffers = allocated[at] = allocated.get(at) or upload.allocate()
        if upload.is_replicated:
            replicated.append(replicas := Replicas(pool, upload.contents, buffers))
            # In a chain, each host sends a tensor once. That is slow only for one that has few others to overlap with.
            sender.add_replicated(replicas, fan_out=1 if size * len(replicas.heads) <= all_replicated else 2)
        else:
            for part in split(upload, buffers) if upload.sizes else [whole(upload.contents, buffers)]:
                sender.add(part)

    for at in sorted(range(len(uploads)), key=lambda at: uploads[at].is_replicated):
        if uploads[at].contents.size:
            sender.add_later(uploads[at].devices, partial(start, at))
    sender.run()
    fresh = _send_instead(replicated, _Sender(pool, len(hosts), None))
    return [tuple(fresh.get(buffer, buffer) for buffer in allocated[at]) for at in range(len(uploads))]


def _send_instead(replicated: Sequence[Replicas], sender: _Sender) -> dict[Buffer, Buffer]:
    """To hosts that the others could not reach. Returns new buffers for those that the failure has spoiled."""
    fresh = {}
    for replicas in replicated:
        for spoiled in replicas.not_reached():
            spoiled.free()
            fresh[spoiled] = device_of(spoiled).alloc(spoiled.size)
            sender.add(whole(replicas.contents, [fresh[spoiled]]))
    sender.run()
    return fresh


@dataclass(eq=False)
class _Job:
    part: Part
    queues: dict[Buffer, HostQueue]
    only_asked: Container[Buffer]
    on_piece: Callable[[Piece, bool], object]
    is_started: bool = False
    is_read: bool = False


class _Sender:
    def __init__(self, pool: ConnectionPool, hosts: int, on_sent: OnSent | None) -> None:
        self._pool = pool
        self._window = min(max(_ALL_WINDOWS // hosts, _LEAST_WINDOW), _MOST_WINDOW)
        self._on_sent = on_sent or (lambda device, size: None)
        self._queues: dict[EngineConnection, HostQueue] = {}
        self._jobs: dict[HostQueue, deque[_Job]] = {}
        self._later: dict[HostQueue, deque[Callable[[], None]]] = {}

    def add_later(self, devices: Sequence[Device], add: Callable[[], None]) -> None:
        """Calls `add` when the first of these devices' hosts has nothing else left to be sent."""
        once = cache(add)
        for queue in {self._queue_for(device) for device in devices}:
            self._later[queue].append(once)

    def add(self, part: Part) -> None:
        self._add(part, (), lambda piece, _: self._on_sent(device_of(piece.buffer), len(piece.data)))

    def add_replicated(self, replicas: Replicas, fan_out: int) -> None:
        left = replicas.contents.size * len(replicas.heads)

        def on_piece(piece: Piece, has_it: bool) -> None:
            nonlocal left
            if not has_it:
                replicas.lacking.add(piece.buffer)
            for buffer in replicas.on_host[piece.buffer]:
                self._on_sent(device_of(buffer), len(piece.data))
            if not (left := left - len(piece.data)):
                replicas.forward(fan_out)

        self._add(whole(replicas.contents, replicas.heads), replicas.followers, on_piece)

    def run(self) -> None:
        while busy := [each for each in self._jobs if self._jobs[each] or self._later[each] or not each.is_idle]:
            for queue in busy:
                if job := self._next_job(queue):
                    self._read_block(job)
                queue.step()
            if not any(map(self._next_job, busy)) and (waiting := [queue for queue in busy if not queue.is_idle]):
                self._pool.wait_for_any([queue.connection for queue in waiting], partial(_can_any_step, waiting))

    def _add(self, part: Part, only_asked: Container[Buffer], on_piece: Callable[[Piece, bool], object]) -> None:
        job = _Job(part, {buffer: self._queue_for(device_of(buffer)) for buffer in part.views}, only_asked, on_piece)
        for queue in set(job.queues.values()):
            self._jobs[queue].append(job)

    def _queue_for(self, device: Device) -> HostQueue:
        if (connection := device._connection) not in self._queues:
            queue = self._queues[connection] = HostQueue(self._pool, connection, self._window)
            self._jobs[queue], self._later[queue] = deque(), deque()
        return self._queues[connection]

    def _next_job(self, queue: HostQueue) -> _Job | None:
        """The host's first, if none of the hosts that it is for has pieces waiting."""
        jobs, later = self._jobs[queue], self._later[queue]
        while jobs and jobs[0].is_read:
            jobs.popleft()
        while later and not jobs:
            later.popleft()()
        return jobs[0] if jobs and not any(each.waiting for each in jobs[0].queues.values()) else None

    def _read_block(self, job: _Job) -> None:
        if not job.is_started:
            job.is_started = True
            for buffer, view in job.part.views.items():
                buffer._version += 1
                self._locate(buffer, view)
        if (block := next(job.part.blocks, None)) is None:
            job.is_read = True
        else:
            _share_out(job, block)

    def _locate(self, buffer: Buffer, view: Readable | None) -> None:
        connection = connection_of(buffer)
        if not (view and connection.devices[0].reads_files and is_worth_asking(connection, buffer.size)):
            return
        if (location := location_of(view)) and (size := len(encode(location))) <= min(CHUNK, buffer.size // 2):
            with self._pool.lock:
                connection.flush_if_crowded()
                connection.add(Locate(buffer.handle, location), size)


def _share_out(job: _Job, block: Block) -> None:
    digests: dict[tuple[int, int], bytes] = {}  # replicas have the same data, which is hashed once
    for buffer, offset, data in block:
        queue, is_sent = job.queues[buffer], buffer not in job.only_asked
        for start in range(0, len(data), CHUNK):
            piece, key, digest = data[start : start + CHUNK], (id(data), start), None
            if is_worth_asking(queue.connection, buffer.size):
                digest = digests[key] = digests.get(key) or blake3(piece).digest()
            queue.waiting.append(Piece(buffer, offset + start, piece, digest, is_sent, job.on_piece))


def _can_any_step(queues: Sequence[HostQueue]) -> bool:
    return any(queue.can_step for queue in queues)
