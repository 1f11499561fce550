"""The shard pass: rewrites a graph of tensors that span devices as one of tensors that each have a single device.

Sums that are left in parts, such as the gradients of data-parallel training, are not combined one by one. Their
users wait while anything else can go on, and the sums are exchanged a bucket at a time. Nodes are taken shallowest
first, so the last layers' buckets are on their way while the backward pass has yet to reach the first.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.shard.buckets import Bucket
from tgd.compiler.shard.halos import Halos
from tgd.compiler.shard.pieces import Shards
from tgd.compiler.shard.ranks import ranks_of
from tgd.compiler.shard.rules import distribute_node, keeps_pending
from tgd.runtime.buffer import Owner


def distribute(order: Sequence[UOp], wanted: Collection[UOp]) -> dict[UOp, Shards]:
    """Each node's parts, in a good order to compute them in. `wanted` nodes are left with nothing pending."""
    if not any(isinstance(node.device, tuple) for node in order):
        return {node: Shards((node,)) for node in order}
    return _Distribution(order, wanted).run()


class _Distribution:
    def __init__(self, order: Sequence[UOp], wanted: Collection[UOp]) -> None:
        self._order, self._wanted = order, wanted
        self._shards: dict[UOp, Shards] = {}
        self._halos = Halos(self._shards)
        groups = {node.device for node in order if isinstance(node.device, tuple)}
        self._has_halos = not any(ranks_of(group[:1]) for group in groups)  # which are not the same on each device
        self._bucket = Bucket(max(map(_count, groups)))
        self._users: defaultdict[UOp, list[UOp]] = defaultdict(list)
        self._places: dict[UOp, tuple[int, int]] = {}  # each node's depth, and its position in the order
        for at, node in enumerate(order):
            self._places[node] = 1 + max((self._places[source][0] for source in node.src), default=0), at
            for source in set(node.src):
                self._users[source].append(node)

    def run(self) -> dict[UOp, Shards]:
        waiting = {node: len(set(node.src)) for node in self._order}
        ready = [self._places[node] for node in self._order if not node.src]
        deferred: list[tuple[int, int]] = []
        while ready or self._bucket.sums:
            if not ready or self._bucket.is_full():
                self._exchange()
                while deferred:
                    heapq.heappush(ready, deferred.pop())
                continue
            node = self._order[heapq.heappop(ready)[1]]
            if not self._take(node):
                deferred.append(self._places[node])
                continue
            for user in self._users[node]:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, self._places[user])
        return self._halos.regions.sent_once()

    def _take(self, node: UOp) -> bool:
        """Finds the node's parts, unless it has to wait for the bucket."""
        sources = [self._shards[source] for source in node.src]
        pending = {source: each for source, each in zip(node.src, sources) if each.pending}
        is_sole_user = all(len(self._users[source]) == 1 and source not in self._bucket.sums for source in pending)
        if pending and not (is_sole_user and keeps_pending(node, sources)):
            self._bucket.sums |= pending
            return False
        self._put(node, self._halos.rewrite(node) or _rewrite(node, sources))
        if self._shards[node].pending and (node in self._wanted or node.op is Op.SHARD):
            self._bucket.sums[node] = self._shards[node]
        return True

    def _put(self, node: UOp, shards: Shards) -> None:
        self._shards[node] = shards
        if self._has_halos:
            self._halos.note(node)

    def _exchange(self) -> None:
        for node, shards in self._bucket.exchange():
            del self._shards[node]  # it takes its place in the order anew
            self._put(node, shards)


def _count(devices: tuple[Owner, ...]) -> int:
    return len(ranks.devices if (ranks := ranks_of(devices[:1])) else devices)


def _rewrite(node: UOp, sources: list[Shards]) -> Shards:
    if any(isinstance(other.device, tuple) for other in (node, *node.src)):
        return distribute_node(node, sources)
    return Shards((node.with_src(tuple(source.parts[0] for source in sources)),))
