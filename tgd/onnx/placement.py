"""Which devices run each node: all of them on a part of the batch, or one each along a pipeline."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from tgd.client.cluster import Device
from tgd.onnx.graph import Graph, Node
from tgd.onnx.values import Home, Weight
from tgd.runtime.devices import format_bytes
from tgd.runtime.errors import OutOfMemory
from tgd.runtime.memory_pool import block_size

_SHARE = 0.75  # of a device's free memory that a replica's weights may take, since it also needs room to work


def fits_on_each(graph: Graph, devices: Sequence[Device]) -> bool:
    return _size(set(_weights(graph))) <= _SHARE * min(device.memory_free for device in devices)


def together(name: str, graph: Graph, home: Home) -> dict[Node, Home]:
    """All nodes on one device, or on each of several."""
    size = _size(set(_weights(graph)))
    _check_fit(name, dict.fromkeys(home if isinstance(home, tuple) else (home,), size))
    return dict.fromkeys(graph.nodes, home)


def pipeline(name: str, graph: Graph, devices: Sequence[Device]) -> dict[Node, Home]:
    """Cuts the nodes, in their order, so that the fullest device is as empty as can be."""
    needs, free = _needs(graph), [max(device.memory_free, 1) for device in devices]
    low, high = 0.0, _size(set(_weights(graph))) / max(free)
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (low, middle) if _cut(needs, [middle * size for size in free]) else (middle, high)
    stages = _cut(needs, [high * size + 1 for size in free])
    _check_fit(name, {device: _size(held) for device, (_, held) in zip(devices, stages)})
    homes: dict[Node, Home] = {node: device for device, (nodes, _) in zip(devices, stages) for node in nodes}
    # What is made from constants alone goes where it is first used.
    wanted: dict[str, Home] = {}
    for node in reversed(graph.nodes):
        if node not in homes:
            homes[node] = next((wanted[name] for name in node.proto.output if name in wanted), devices[0])
        wanted |= dict.fromkeys(node.reads, homes[node])
    return homes


def _needs(graph: Graph) -> dict[Node, set[Weight]]:
    """Each node that depends on the inputs, and the weights that it reads, as they are or through other nodes."""
    made_from = {name: {value} if isinstance(value, Weight) else set() for name, value in graph.constants.items()}
    needs = {}
    for node in graph.nodes:
        weights = set(_inner_weights(node)).union(*(made_from.get(name, ()) for name in node.reads))
        if node.reads <= made_from.keys():
            made_from |= dict.fromkeys(node.proto.output, weights)
        else:
            needs[node] = weights
    return needs


def _cut(needs: dict[Node, set[Weight]], rooms: list[float]) -> list[tuple[list[Node], set[Weight]]]:
    """Each device's nodes and weights, when they are filled in turn. It is empty if there is not room for all."""
    stages: list[tuple[list[Node], set[Weight]]] = [([], set()) for _ in rooms]
    at = used = 0
    for node, weights in needs.items():
        while used + (added := _size(weights - stages[at][1])) > rooms[at]:
            at, used = at + 1, 0
            if at == len(rooms):
                return []
        used += added
        stages[at][0].append(node)
        stages[at][1].update(weights)
    return stages


def _weights(graph: Graph) -> Iterator[Weight]:
    own = (value for value in graph.constants.values() if isinstance(value, Weight))
    return itertools.chain(own, *map(_inner_weights, graph.nodes))


def _inner_weights(node: Node) -> Iterator[Weight]:
    return itertools.chain(*(_weights(value) for value in node.attributes.values() if isinstance(value, Graph)))


def _size(weights: Iterable[Weight]) -> int:
    return sum(block_size(math.prod(weight.shape) * weight.dtype.itemsize) for weight in weights)


def _check_fit(name: str, needs: dict[Device, int]) -> None:
    for device, size in needs.items():
        if size and size > (free := device.memory_free):
            raise OutOfMemory(
                f"{device} would have to hold {format_bytes(size)} of the weights of {name}, and has "
                f"{format_bytes(free)} free: cut it into a pipeline over more devices"
            )
