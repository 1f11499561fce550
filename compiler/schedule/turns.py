"""Turns, by which a pipeline has the work on its micro-batches ordered. They change no value.

A CONTIGUOUS node may name a turn. Work that needs its value is then scheduled after the work of all earlier turns.
"""

from __future__ import annotations

from collections.abc import Sequence

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp


def names_turn(node: UOp) -> bool:
    return node.op is Op.CONTIGUOUS and node.arg is not None


def find_turns(order: Sequence[UOp]) -> dict[UOp, int]:
    """Each node's turn, if the graph names any. `order` has sources first."""
    if not any(map(names_turn, order)):
        return {}
    turns: dict[UOp, int] = {}
    for node in order:
        if known := [turns[source] for source in node.src if source in turns] + [node.arg] * names_turn(node):
            turns[node] = max(known)
    # Other work, such as a dropout's mask, is put off until its first user's turn, so that it takes no memory before.
    for node in reversed(order):
        for source in node.src if node in turns else ():
            turns[source] = min(turns.get(source, turns[node]), turns[node])
    return turns
