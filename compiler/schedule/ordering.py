"""Puts the stored tensors in an order to compute them in, and decides which updates happen in place.

An update may take over the old value's buffer once every other reader of that value has run. It cannot if the old
value is still wanted afterwards, or if some reader needs the update's result first; it then gets a new buffer.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from tgd.compiler.ir.arguments import Exchange
from tgd.compiler.ir.ops import OVERWRITES, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.schedule.fusion import Fusion, Kernel
from tgd.compiler.schedule.indexing import offset
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.schedule.turns import find_turns
from tgd.compiler.simplify import simplify


def reads_elsewhere(kernel: Kernel) -> bool:
    """Whether an update reads old elements other than the one that it writes, which it might have overwritten."""
    old = storage_of(kernel.output.src[0])
    reads = [use for use in kernel.loads if use.node is old]
    written = simplify(offset(kernel.store_at, kernel.output.shape)) if reads else None
    return any(simplify(offset(use.at, old.shape)) is not written for use in reads)


def surviving(held: Collection[UOp], is_stored: Callable[[UOp], bool]) -> set[UOp]:
    """The stored values that the held ones are, or would be computed from."""
    return set(filter(is_stored, toposort(held, lambda node: not is_stored(node))))


def order_work(order: Sequence[UOp], fusion: Fusion, kept: Collection[UOp]) -> list[tuple[UOp, bool]]:
    """Each stored node, after those that it reads, and whether it takes over the buffer of its old value."""
    work = [node for node in order if node in fusion.stored]
    inputs = {node: _inputs(node, fusion) for node in work}
    # What needs no data from another device goes first, so that a device works while that data is on its way.
    rank: dict[UOp, tuple[int, int, int]] = {}
    turns = find_turns(order)
    for at, node in enumerate(work):
        hops = max((rank[source][1] + _travels(source) for source in inputs[node]), default=0)
        rank[node] = turns.get(node, 0), hops, at
    readers: defaultdict[UOp, set[UOp]] = defaultdict(set)
    for node in work:
        for source in inputs[node]:
            readers[source].add(node)
    waiting = {node: len(inputs[node]) for node in work}
    ready = sorted(rank[node] for node in work if not inputs[node])
    deferred: dict[UOp, UOp] = {}  # by old value: the update that waits for its other readers
    taken = set(kept)
    result: list[tuple[UOp, bool]] = []
    while ready or deferred:
        if ready:
            node = work[heapq.heappop(ready)[-1]]
            old = storage_of(node.src[0]) if node in fusion.kernels and node.op in OVERWRITES else None
            is_in_place = old in inputs[node] and old not in taken and not reads_elsewhere(fusion.kernels[node])
            if old is not None and is_in_place and len(readers[old]) > 1:
                if deferred.setdefault(old, node) is node:
                    continue
                is_in_place = False
            if old is not None and is_in_place:
                taken.add(old)
        else:
            node, is_in_place = deferred.pop(next(iter(deferred))), False
        result.append((node, is_in_place))
        for source in inputs[node]:
            readers[source].remove(node)
            if len(readers[source]) == 1 and source in deferred:
                heapq.heappush(ready, rank[deferred.pop(source)])
        for reader in readers[node]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, rank[reader])
    return result


def _travels(node: UOp) -> bool:
    return node.op is Op.COPY or (node.op is Op.CALL and isinstance(node.arg, Exchange))


def _inputs(node: UOp, fusion: Fusion) -> set[UOp]:
    if node.op is Op.CALL or node.op is Op.OUTPUT:
        return set(map(storage_of, node.src))
    inputs = {use.node for use in fusion.kernels[node].loads} if node in fusion.kernels else set()
    if (node.op is Op.COPY or node.op in OVERWRITES) and (old := storage_of(node.src[0])) in fusion.stored:
        inputs.add(old)
    return inputs
