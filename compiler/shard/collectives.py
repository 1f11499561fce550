"""Collectives. Data crosses to each host once, and is combined or handed on within the host.

Between hosts, most are one step (`exchanges.py`). A broadcast and an uneven all-to-all are plain copies, and so are all
of them for a daemon of release 0.1.0. Then a small message goes directly, for the fewest hops. A large one goes around
a ring in chunks, so that each link carries its share, all at the same time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from tgd.compiler.ir.arguments import Split
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.shard import exchanges
from tgd.compiler.shard.pieces import (
    SMALL,
    copy,
    cut,
    cuts,
    even_sizes,
    home,
    join,
    reshape,
    senders,
    size_in_bytes,
    starts_of,
)
from tgd.compiler.shard.ranks import ranks_of
from tgd.compiler.sizes import capacity, is_static
from tgd.runtime.buffer import Owner

_CHUNK = 8 << 20
_MAX_MESH = 8  # hosts that may all send to each other at once


def broadcast(node: UOp, devices: Sequence[Owner]) -> list[UOp]:
    hosts = list(dict.fromkeys(device.host for device in devices))
    origin = home(node).host
    at = hosts.index(origin) + 1 if origin in hosts else 0
    route = [host for host in hosts[at:] + hosts[:at] if host != origin]
    gateways = {device.host: device for device in reversed(devices)}
    arrived = [node]
    if _suits_a_chain(node, len(route)):
        chunks = _chunks(node, 1)
        for host in route:
            chunks = [copy(chunk, gateways[host]) for chunk in chunks]
            arrived.append(reshape(join(chunks, 0), node.shape))
    else:
        for host, sender in zip(route, senders(len(route) + 1, size_in_bytes(node))):
            arrived.append(copy(arrived[sender], gateways[host]))
    by_host = dict(zip([origin, *route], arrived))
    return [copy(by_host[device.host], device) for device in devices]


def all_gather(parts: Sequence[UOp], axis: int, devices: Sequence[Owner]) -> list[UOp]:
    gateways = _gateways(devices)
    if local := _by_gateway(parts, gateways):
        joined = [join([copy(part, gateway) for part in own], axis) for gateway, own in zip(gateways, local)]
        gathered = exchanges.all_gather(joined, Split(axis, tuple(int(part.shape[axis]) for part in joined)))
    else:
        gathered = [join(pieces, axis) for pieces in zip(*(broadcast(part, gateways) for part in parts))]
    wholes = {gateway.host: whole for gateway, whole in zip(gateways, gathered)}
    return [copy(wholes[device.host], device) for device in devices]


def all_to_all(parts: Sequence[UOp], old: Split, new: Split, devices: Sequence[Owner]) -> list[UOp]:
    """From one split to another, along the same axis or a different one."""
    is_in_place = list(map(home, parts)) == list(devices)
    if is_in_place and exchanges.take_steps(devices) and exchanges.is_even_swap(parts[0], old, new):
        return exchanges.all_to_all(parts, old, new)
    results = []
    for device, start, size in zip(devices, starts_of(new.sizes), new.sizes):
        pieces = []
        for part, offset, held in zip(parts, starts_of(old.sizes), old.sizes):
            if old.axis == new.axis:
                low, high = (min(max(edge - offset, 0), held) for edge in (start, start + size))
                pieces.append(copy(cut(part, new.axis, low, high - low), device))
            else:
                pieces.append(copy(cut(part, new.axis, start, size), device))
        results.append(join(pieces, old.axis))
    return results


def reduce_to(parts: Sequence[UOp], op: Op, device: Owner) -> UOp:
    return _combine([copy(total, device) for total in _per_host(parts, op)], op)


def reduce_scatter(parts: Sequence[UOp], op: Op, split: Split, devices: Sequence[Owner]) -> list[UOp]:
    totals = _per_host(parts, op)
    if list(map(home, parts)) == list(devices) and (local := _by_gateway(parts, _gateways(devices))):
        sizes = iter(split.sizes)
        splits = [Split(split.axis, tuple(next(sizes) for _ in own)) for own in local]
        shares = exchanges.reduce_scatter(totals, op, Split(split.axis, tuple(sum(each.sizes) for each in splits)))
        return list(map(copy, (piece for share, own in zip(shares, splits) for piece in cuts(share, own)), devices))
    pieces = zip(*(cuts(total, split) for total in totals))
    return [_combine([copy(piece, device) for piece in own], op) for device, own in zip(devices, pieces)]


def all_reduce(parts: Sequence[UOp], op: Op) -> list[UOp]:
    """Every device gets the same bits: each element is combined in one place, or in one order by identical devices."""
    totals = _per_host(parts, op)
    gateways = [home(total) for total in totals]
    is_uniform = len({(gateway.info.name, gateway.info.driver) for gateway in gateways}) == 1
    if exchanges.take_steps(gateways) or ranks_of(gateways):
        results = exchanges.all_reduce(totals, op)
    elif len(gateways) == 2 and is_uniform and _is_large(totals[0]):
        results = _swap(totals, op)
    elif len(gateways) > 1 and _is_large(totals[0]):
        results = _ring(totals, op)
    elif is_uniform and len(gateways) <= _MAX_MESH:
        results = [_combine([copy(total, gateway) for total in totals], op) for gateway in gateways]
    else:
        results = broadcast(reduce_to(totals, op, gateways[0]), gateways)
    by_host = {home(result).host: result for result in results}
    return [copy(by_host[home(part).host], home(part)) for part in parts]


def _suits_a_chain(node: UOp, hops: int) -> bool:
    """In a chain, the chunks follow each other closely. A tree has fewer hops, but each takes all of the chunks."""
    chunks = -(-size_in_bytes(node) // _CHUNK)
    return hops > 1 and _is_large(node) and hops + chunks - 1 <= hops.bit_length() * chunks


def _swap(totals: list[UOp], op: Op) -> list[UOp]:
    """Two hosts that swap their totals move no more than a ring would, in one step, with nothing to cut or join."""
    results = []
    for own, other in (totals, totals[::-1]):
        arrived = copy(other, home(own))
        total = _combine([arrived if part is other else own for part in totals], op)
        results.append(UOp(Op.ASSIGN, total.dtype, (arrived, total)))  # in the memory that it has arrived in
    return results


def _ring(totals: list[UOp], op: Op) -> list[UOp]:
    """Each chunk starts at another host, gathers the sum on its way around, and goes around once more."""
    count = len(totals)
    finished: list[list[UOp]] = [[] for _ in totals]
    for number, chunks in enumerate(zip(*(_chunks(total, count) for total in totals))):
        route = [(number + step) % count for step in range(count)]
        running = chunks[route[0]]
        for stop in route[1:]:
            running = copy(running, home(totals[stop])).apply(op, chunks[stop])
        for stop in route[-1:] + route[:-1]:
            finished[stop].append(running := copy(running, home(totals[stop])))
    return [reshape(join(chunks, 0), total.shape) for chunks, total in zip(finished, totals)]


def _chunks(node: UOp, multiple: int) -> list[UOp]:
    count, size = -(-size_in_bytes(node) // (_CHUNK * multiple)) * multiple, capacity(node.shape)
    return cuts(reshape(node, (size,)), Split(0, even_sizes(size, count)))


def _gateways(devices: Sequence[Owner]) -> list[Owner]:
    """The first of each host."""
    firsts: dict[str, Owner] = {}
    for device in devices:
        firsts.setdefault(device.host, device)
    return list(firsts.values())


def _by_gateway(parts: Sequence[UOp], gateways: Sequence[Owner]) -> list[list[UOp]] | None:
    """Each host's parts, if they are in the hosts' order and one step can exchange them."""
    runs = [list(own) for _, own in itertools.groupby(parts, lambda part: home(part).host)]
    is_in_order = [home(own[0]).host for own in runs] == [gateway.host for gateway in gateways]
    has_data = all(is_static(part.shape) for part in parts) and any(capacity(part.shape) for part in parts)
    return runs if is_in_order and has_data and exchanges.take_steps(gateways) else None


def _per_host(parts: Sequence[UOp], op: Op) -> list[UOp]:
    hosts: dict[str, list[UOp]] = {}
    for part in parts:
        hosts.setdefault(home(part).host, []).append(part)
    return [_combine([copy(part, home(local[0])) for part in local], op) for local in hosts.values()]


def _combine(nodes: Sequence[UOp], op: Op) -> UOp:
    return functools.reduce(lambda total, node: total.apply(op, node), nodes)


def _is_large(node: UOp) -> bool:
    return is_static(node.shape) and size_in_bytes(node) > SMALL
