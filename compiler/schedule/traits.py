"""What fusion needs to know about all that lies under a node, found in one pass from the leaves up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tgd.compiler.ir.ops import ARITHMETIC, IDENTITIES, MOVEMENTS, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.sizes import capacity

_GENERATED = frozenset({Op.CONST, Op.SCALAR, Op.SIZE, Op.IOTA, Op.FILL})
_COSTLY = frozenset({Op.MATH, Op.THREEFRY, Op.DIV})


class Traits(NamedTuple):
    is_generated: bool  # made cheaply from indices and scalars alone, like a mask
    is_transparent: bool  # never worth a buffer of its own: what is under it would be the better thing to store
    is_heavy: bool  # computing one element runs a reduction that nothing else has a share in
    is_inflated: bool  # far larger than what it is made of, like the product inside a matmul
    footprint: int  # how many different elements it can have


def find_traits(order: Sequence[UOp], stored: Collection[UOp]) -> dict[UOp, Traits]:
    users = Counter(source for node in order for source in set(node.src))
    traits: dict[UOp, Traits] = {}
    for node in order:
        op, size = node.op, capacity(node.shape)
        if node in stored:
            traits[node] = Traits(False, False, False, False, size)
            continue
        below = [traits[source] for source in node.src]
        is_view = op in MOVEMENTS or op in IDENTITIES
        is_cheap = is_view or op in _GENERATED or (op in ARITHMETIC and op not in _COSTLY)
        is_generated = is_cheap and all(source.is_generated for source in below)
        widest = max((source.footprint for source in below), default=size)
        is_widening = op is Op.CAST and node.dtype.itemsize >= node.src[0].dtype.itemsize
        is_inflated = op is not Op.GATHER and size > 8 * widest
        is_unpacking = op is Op.BITCAST or (op in (Op.AND, Op.SHR) and node.src[1].op is Op.CONST)
        is_transparent = is_generated or is_view or is_widening or is_inflated or is_unpacking
        # The words of a block are few, and their sum becomes one DOT.
        is_heavy = (op is Op.FOLD and node.src[0].op is not Op.DOT) or any(
            traits[source].is_heavy and users[source] == 1 and capacity(source.shape) >= size for source in node.src
        )
        footprint = min(size, widest) if op in MOVEMENTS or is_widening else size
        traits[node] = Traits(is_generated, is_transparent, is_heavy, is_inflated, footprint)
    return traits
