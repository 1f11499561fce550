"""A replicated tensor leaves the client once. The hosts that lack it get it from each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tgd.client.cluster.buffer_io import WORTH_CACHING
from tgd.client.cluster.connections.engine import EngineConnection, Request
from tgd.client.cluster.connections.pool import ConnectionPool
from tgd.client.cluster.graph import Graph
from tgd.client.cluster.uploads.parts import connection_of
from tgd.runtime.buffer import Buffer
from tgd.runtime.errors import HostLost
from tgd.runtime.files.views import Extent
from tgd.runtime.items import ExecItem
from tgd.runtime.wire.commands import Keep


class Replicas:
    """The buffers of one tensor. Each host has a *head* among them, from which its other devices copy."""

    def __init__(self, pool: ConnectionPool, contents: Extent, buffers: Sequence[Buffer]) -> None:
        self.contents = contents
        self._pool = pool
        hosts: dict[EngineConnection, list[Buffer]] = {}
        for buffer in sorted(buffers, key=_likeliest_first):
            hosts.setdefault(connection_of(buffer), []).append(buffer)
        self.on_host = {group[0]: group for group in hosts.values()}  # by head
        self.heads = list(self.on_host)
        # The client sends these nothing. They are `lacking` if their host cannot find every piece for itself.
        self.followers = {
            head for head in self.heads[1:] if contents.size >= WORTH_CACHING and not connection_of(head).is_cut_off
        }
        self.lacking: set[Buffer] = set()
        self._arrivals: dict[Buffer, Request] = {}

    def forward(self, fan_out: int) -> None:
        """Call it once the heads have all that the client gives them. It goes down a tree, which may be a chain."""
        receivers = [head for head in self.heads if head in self.lacking]
        tree = [self.heads[0], *receivers]
        items = [ExecItem.copy(head, tree[number // fan_out]) for number, head in enumerate(receivers)]
        items += [ExecItem.copy(other, head) for head, group in self.on_host.items() for other in group[1:]]
        if items:
            Graph(self._pool, items).replay()
        for head in receivers:
            with self._pool.lock_with_credit(connection := connection_of(head)):
                self._arrivals[head] = connection.read(head.handle, 0, 0)  # its answer is the transfer's outcome
                if connection.has_cache and connection.devices[0].takes_keep:
                    connection.add(Keep(head.handle))
                connection.flush()

    def not_reached(self) -> Iterator[Buffer]:
        """Waits for what was forwarded, and yields the buffers that it did not get to."""
        for head, request in self._arrivals.items():
            try:
                self._pool.answer(connection := connection_of(head), request)
            except HostLost:
                self._pool.check(connection)
                connection.is_cut_off = True
                yield from self.on_host[head]


def _likeliest_first(buffer: Buffer) -> tuple[bool, bool, bool]:
    """The first is to pass the data on, and should need none from the client."""
    connection = connection_of(buffer)
    return connection.is_cut_off, not connection.devices[0].reads_files, not connection.has_cache
