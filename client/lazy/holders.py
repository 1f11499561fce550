"""Questions about who else holds a value, answered from each node's `holders`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from tgd.client.lazy.nodes import LazyNode
from tgd.compiler.ir.uop import UOp


def held_from_outside(graph: Collection[UOp]) -> list[UOp]:
    """The nodes that have a holder which is no node of the graph."""
    inside = set(map(id, graph))
    return [node for node in graph if type(node) is LazyNode and not node.holders.keys() <= inside]


def has_one_holder(node: LazyNode) -> bool:
    """Whether only one holder can see a computed value's buffer, which it can then overwrite unnoticed."""
    while len(node.holders) == 1 and node.src:
        node = node.src[0]
    return len(node.holders) == 1


def count_tensors(node: LazyNode) -> int:
    """How many tensors outside a capture have this value."""
    return sum(getattr(holder, "_own_node", None) is node and not holder._tracer for holder in _holders(node))


def tensors_built_on(nodes: Iterable[UOp], passes: Callable[[UOp], bool]) -> list[UOp]:
    """The values of tensors that are these nodes, or are built on them through nodes that each pass the test."""
    found = [node for node in nodes if isinstance(node, LazyNode)]
    seen = set(found)
    for node in found:  # which grows
        for holder in _holders(node):
            if isinstance(holder, LazyNode) and holder not in seen and passes(holder):
                seen.add(holder)
                found.append(holder)
    return [node for node in found if count_tensors(node)]


def _holders(node: LazyNode) -> list[Any]:
    return [reference() for reference, _ in node.holders.copy().values()]
