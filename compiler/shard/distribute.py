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
from tgd.compiler.shard.collectives import all_reduce
from tgd.compiler.shard.halos import Halos
from tgd.compiler.shard.pieces import Shards, cut, join, reshape, size_in_bytes, starts_of
from tgd.compiler.shard.ranks import ranks_of
from tgd.compiler.shard.rules import distribute_node, keeps_pending
from tgd.compiler.sizes import capacity, is_static
from tgd.runtime.buffer import Owner

_BUCKET_PER_DEVICE = 1 << 20  # bytes, so that a ring's chunks stay large however many devices there are


def distribute(order: Sequence[UOp], wanted: Collection[UOp]) -> dict[UOp, Shards]:
    """Each node's parts, in a good order to compute them in. `wanted` nodes are left with nothing pending."""
    if not any(isinstance(node.device, tuple) for node in order):
        return {node: Shards((node,)) for node in order}
    return _Distribution(order, wanted).halos.regions.sent_once()


class _Distribution:
    def __init__(self, order: Sequence[UOp], wanted: Collection[UOp]) -> None:
        self.shards: dict[UOp, Shards] = {}
        self.halos = Halos(self.shards)
        groups = {node.device for node in order if isinstance(node.device, tuple)}
        self._capacity = _BUCKET_PER_DEVICE * max(4, *map(_count, groups))
        has_halos = not any(ranks_of(group[:1]) for group in groups)  # which are not the same on each device
        self._bucket: dict[UOp, None] = {}
        self._deferred: list[tuple[int, int]] = []
        self._ready: list[tuple[int, int]] = []
        users: defaultdict[UOp, list[UOp]] = defaultdict(list)
        ranks: dict[UOp, tuple[int, int]] = {}
        for at, node in enumerate(order):
            ranks[node] = 1 + max((ranks[source][0] for source in node.src), default=0), at
            for source in set(node.src):
                users[source].append(node)
        waiting = {node: len(set(node.src)) for node in order}
        self._ready += [ranks[node] for node in order if not node.src]
        while self._ready or self._bucket:
            if not self._ready or sum(map(size_in_bytes, self._bucket)) >= self._capacity:
                self._exchange()
                continue
            node = order[heapq.heappop(self._ready)[1]]
            sources = [self.shards[source] for source in node.src]
            if pending := [source for source, each in zip(node.src, sources) if each.pending]:
                is_sole_user = all(len(users[source]) == 1 and source not in wanted for source in pending)
                if not (is_sole_user and keeps_pending(node, sources)):
                    self._bucket |= dict.fromkeys(pending)
                    self._deferred.append(ranks[node])
                    continue
            self.shards[node] = each = self.halos.rewrite(node) or _rewrite(node, sources)
            if has_halos:
                self.halos.note(node)
            if each.pending and node in wanted:
                self._bucket[node] = None
            for user in users[node]:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(self._ready, ranks[user])

    def _exchange(self) -> None:
        groups: defaultdict[object, list[UOp]] = defaultdict(list)
        for node in self._bucket:
            is_alone = not is_static(node.shape) or size_in_bytes(node) >= self._capacity
            groups[node.device, node.dtype, self.shards[node].pending, node if is_alone else None].append(node)
        for nodes in groups.values():
            shards = [self.shards.pop(node) for node in nodes]
            self.shards |= dict(zip(nodes, _all_reduce_together(shards)))
        for rank in self._deferred:
            heapq.heappush(self._ready, rank)
        self._bucket, self._deferred = {}, []


def _count(devices: tuple[Owner, ...]) -> int:
    return len(ranks.devices if (ranks := ranks_of(devices[:1])) else devices)


def _rewrite(node: UOp, sources: list[Shards]) -> Shards:
    if any(isinstance(other.device, tuple) for other in (node, *node.src)):
        return distribute_node(node, sources)
    return Shards((node.with_src(tuple(source.parts[0] for source in sources)),))


def _all_reduce_together(shards: list[Shards]) -> list[Shards]:
    op = shards[0].pending
    assert isinstance(op, Op)
    if len(shards) == 1:
        return [Shards(tuple(all_reduce(shards[0].parts, op)))]
    shapes = [each.parts[0].shape for each in shards]
    sizes = list(map(capacity, shapes))
    on_each_device = zip(*(each.parts for each in shards))
    totals = all_reduce([join([reshape(p, (n,)) for p, n in zip(parts, sizes)], 0) for parts in on_each_device], op)
    places = zip(starts_of(sizes), sizes, shapes)
    return [Shards(tuple(reshape(cut(total, 0, at, size), shape) for total in totals)) for at, size, shape in places]
