"""Who else holds a value, as told by CPython's reference counts.

A stray reference can only cost a copy. And nobody can reach a node's memory without being counted: they hold the node,
or the tuple of sources that it is in, or the argument that names its buffers.
"""

from __future__ import annotations

from collections.abc import Iterable
from sys import getrefcount
from typing import Any

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.structure import FlatGraph


def held_nodes(flat: FlatGraph) -> list[UOp]:
    """Those with references from outside the graph: what is left of a node's count after the graph's own."""
    inner = dict.fromkeys(range(-1, len(flat.entries)), 0)
    for _, _, _, sources in flat.entries:
        for position in sources:
            inner[position] += 1
    table: dict[Any, int] = flat.positions
    table[object()] = -1  # shows how many references the counting itself makes
    counts = list(map(getrefcount, table))
    table.popitem()
    lent = _held_through_parts(table)
    return [node for (node, at), count in zip(table.items(), counts) if count - inner[at] > counts[-1] or node in lent]


def is_sole_owner(holder: Any) -> bool:
    """Whether nothing but `holder._uop` can see its buffer, which can then be overwritten unnoticed."""
    # The new object is held as an unshared node is: by one container, and by this list.
    lone = (object(),)
    chain: list[Any] = [lone[0], holder._uop]
    while chain[-1].src:
        chain.append(chain[-1].src[0])
    return len(set(map(getrefcount, chain))) == 1 and not _held_through_parts(chain[1:])


def _held_through_parts(nodes: Iterable[UOp]) -> set[UOp]:
    """Another node can be built on a node's `src`, or on a BUFFER's `arg`, and that adds to no node's count."""
    held: set[UOp] = set()
    for node in nodes:
        if node.src:
            if getrefcount(node.src) > _UNSHARED:
                held.update(node.src)
        elif node.op is Op.BUFFER and getrefcount(node.arg) > _UNSHARED:
            held.add(node)
    return held


def _count_of_unshared_part() -> int:
    node = UOp(Op.GROUP, src=(UOp(Op.GROUP, arg=object()),))
    return getrefcount(node.src)


_UNSHARED = _count_of_unshared_part()
