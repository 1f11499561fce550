"""Brings a value from the layout that it has to the one that is needed, by the cheapest collective that does it."""

from __future__ import annotations

from collections.abc import Sequence

from tgd.compiler.ir.arguments import Split
from tgd.compiler.ir.ops import OVERWRITES, Op
from tgd.compiler.ir.uop import UOp, substitute, toposort
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard import collectives
from tgd.compiler.shard.pieces import Shards, copy, cuts, empty, home, part_shapes
from tgd.compiler.shard.ranks import conform_as_one, ranks_of
from tgd.runtime.buffer import Owner

_SOURCES = (Op.IOTA, Op.FILL)
_DATA = frozenset({Op.BUFFER, Op.EMPTY, Op.COPY, Op.CONTIGUOUS, Op.FOLD, Op.CUSTOM, Op.OUTPUT}) | OVERWRITES


def conform(value: Shards, devices: Sequence[Owner], split: Split | None) -> Shards:
    parts, is_in_place = value.parts, [part.device for part in value.parts] == list(devices)
    if is_in_place and (value.split, value.pending) == (split, None):
        return value
    if ranks_of([*devices, home(parts[0])]):
        moved = [_as_one(value, devices[0], split)]
    elif value.pending and split:
        moved = collectives.reduce_scatter(parts, value.pending, split, devices)
    elif value.pending and is_in_place:
        moved = collectives.all_reduce(parts, value.pending)
    elif value.pending:
        moved = collectives.broadcast(collectives.reduce_to(parts, value.pending, devices[0]), devices)
    elif value.split and split:
        moved = collectives.all_to_all(parts, value.split, split, devices)
    elif value.split:
        moved = collectives.all_gather(parts, value.split.axis, devices)
    else:
        moved = _from_whole(parts, devices, split)
    return Shards(tuple(moved), split)


def _as_one(value: Shards, device: Owner, split: Split | None) -> UOp:
    if not (value.split or value.pending):
        [whole] = value.parts
        if storage_of(whole).op is Op.EMPTY:
            return empty(whole, part_shapes(whole.shape, split, 1)[0], device)
        if (generators := _generators(whole)) is not None:
            value = Shards((_made_on(whole, generators, device),))
    return conform_as_one(value, device, split)


def _made_on(node: UOp, generators: Sequence[UOp], device: Owner) -> UOp:
    """What is made from indices alone, random numbers included, is made where it is needed."""
    return substitute(node, {g: UOp(g.op, g.dtype, g.src, g.arg._replace(device=device)) for g in generators})


def _from_whole(replicas: Sequence[UOp], devices: Sequence[Owner], split: Split | None) -> list[UOp]:
    first = replicas[0]
    if storage_of(first).op is Op.EMPTY:
        return [empty(first, shape, d) for shape, d in zip(part_shapes(first.shape, split, len(devices)), devices)]
    nearest: dict[object, UOp] = {home(replica).host: replica for replica in replicas}
    nearest |= {home(replica): replica for replica in replicas}
    sources = [nearest.get(device, nearest.get(device.host)) for device in devices]
    far = [device for device, source in zip(devices, sources) if source is None or source.device is not device]
    if far and (generators := _generators(first)) is not None:
        sources = [_made_on(first, generators, device) for device in devices]
    if split:
        return [copy(cuts(first if s is None else s, split)[at], d) for at, (s, d) in enumerate(zip(sources, devices))]
    remote = [device for device, source in zip(devices, sources) if source is None]
    sent = dict(zip(remote, collectives.broadcast(first, remote)))
    return [sent[device] if source is None else copy(source, device) for source, device in zip(sources, devices)]


def _generators(node: UOp) -> list[UOp] | None:
    """The leaves of a graph that reads no data, or None if it does."""
    nodes = toposort([node], lambda below: below.op not in _DATA)
    return None if any(below.op in _DATA for below in nodes) else [below for below in nodes if below.op in _SOURCES]
