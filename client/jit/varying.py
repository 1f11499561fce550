"""Which nodes of a traced call differ from call to call."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tgd.client.jit.tracer import Draw
from tgd.compiler.ir.uop import UOp


def varying_nodes(order: Sequence[UOp], inputs: Collection[UOp]) -> set[UOp]:
    """Those that can differ from call to call."""
    varying = set(inputs)
    for node in order:
        if not varying.isdisjoint(node.src) or _changes(node.arg):
            varying.add(node)
    return varying


def _changes(arg: object) -> bool:
    """Whether a node's argument holds a random key or a size that varies. A custom kernel counts too."""
    return isinstance(arg, Draw | UOp) or (isinstance(arg, tuple) and any(map(_changes, arg)))
