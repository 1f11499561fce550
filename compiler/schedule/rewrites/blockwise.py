"""Computes a huge product that soon shrinks again a block at a time, as attention does with its scores.

The blocks run one after another, so the memory planner gives them all the same temporaries.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tgd.compiler.ir.ops import ARITHMETIC, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.matmuls import library_types
from tgd.compiler.shard.pieces import cut, home, join, put
from tgd.compiler.sizes import capacity, product

_HUGE = 1 << 24  # elements
_BLOCK = 1 << 21
_MAX_BLOCKS = 256
_MAX_LENGTH = 64  # of a chain, in nodes


class Chain(NamedTuple):
    """The nodes from a huge product to the first small one that all its uses pass through, and an axis of each."""

    axes: dict[UOp, int]
    size: int  # of that axis
    step: int


def find_chains(order: Sequence[UOp], wanted: Collection[UOp]) -> dict[UOp, Chain]:
    """By their last nodes."""
    starts = [at for at, node in enumerate(order) if node.op is Op.FOLD and _is_huge_product(node)]
    users = Counter(source for node in order for source in set(node.src)) if starts else Counter()
    chains: dict[UOp, Chain] = {}
    for at in starts:
        if not any(order[at] in chain.axes for chain in chains.values()) and (
            chain := _follow(order[at:], users, wanted)
        ):
            chains[next(reversed(chain.axes))] = chain
    return chains


def _is_huge_product(fold: UOp) -> bool:
    terms = fold.src[0]
    is_product = terms.op is Op.MUL and all(8 * capacity(factor.shape) < capacity(terms.shape) for factor in terms.src)
    return is_product and capacity(fold.shape) >= _HUGE * _scale(fold)


def _scale(node: UOp) -> int:
    """A library needs large products to be fast, so there both sizes count for each 2 GiB of memory."""
    has_library = node.device and library_types(home(node).info.target)
    return max(home(node).info.memory_total >> 31, 1) if has_library else 1


def _follow(order: Sequence[UOp], users: Counter[UOp], wanted: Collection[UOp]) -> Chain | None:
    first, total = order[0], capacity(order[0].shape)
    # One candidate for each axis of the product, for as long as no node mixes elements along it.
    candidates = [{first: axis} for axis, size in enumerate(first.shape) if isinstance(size, int) and size > 1]
    last, open_uses = first, users[first]
    for node in order[1:]:
        if not candidates or last in wanted or len(candidates[0]) > _MAX_LENGTH:
            return None
        if not (inside := [source for source in set(node.src) if source in candidates[0]]):
            continue
        for axes in candidates:
            axis, *others = {_carried(node, source, axes[source]) for source in inside}
            if axis is not None and not others:
                axes[node] = axis
        candidates, last, open_uses = [axes for axes in candidates if node in axes], node, open_uses - len(inside)
        if candidates and not open_uses and 4 * capacity(node.shape) <= total:
            count = min(-(-total // (_BLOCK * _scale(first))), _MAX_BLOCKS)
            axes = max(candidates, key=lambda axes: min(int(first.shape[axes[first]]), count))
            size = int(first.shape[axes[first]])
            step = -(-size // count)
            return Chain(axes, size, step + -step % 16 if step > 16 else step)
        open_uses += users[node]
    return None


def _carried(node: UOp, source: UOp, axis: int) -> int | None:
    """Where an axis of the source is in the node, if each slice along it comes from that slice alone."""
    if node.op in ARITHMETIC or node.op in (Op.EXPAND, Op.MARK):
        return axis + len(node.shape) - len(source.shape)
    if node.op is Op.FOLD:
        return None if axis in node.arg.axes else axis
    if node.op is Op.PERMUTE:
        return int(node.arg.index(axis))
    if node.op is Op.RESHAPE:
        place = product(source.shape[:axis]), source.shape[axis]
        return next((at for at, size in enumerate(node.shape) if (product(node.shape[:at]), size) == place), None)
    return None


def in_blocks(chain: Chain, outside: Mapping[UOp, UOp]) -> UOp:
    """The chain's last node. `outside` has what stands for each source that is not in the chain."""

    def block(start: int, size: int) -> UOp:
        parts: dict[UOp, UOp] = {}
        for node, axis in chain.axes.items():
            for source in node.src:
                if source not in chain.axes:
                    own = axis - len(node.shape) + len(source.shape)
                    is_along = own >= 0 and source.shape[own] != 1
                    parts[source] = cut(outside[source], own, start, size) if is_along else outside[source]
            arg = put(node.arg, axis, size) if node.op in (Op.RESHAPE, Op.EXPAND) else node.arg
            parts[node] = UOp(node.op, node.dtype, tuple([parts[source] for source in node.src]), arg)
        return parts[node]

    blocks = [block(start, min(chain.step, chain.size - start)) for start in range(0, chain.size, chain.step)]
    return join(blocks, next(reversed(chain.axes.values())))
