"""Brings a graph to the form that fusion works on: on single devices, and with each operation in the shape to run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import VOID, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.schedule.rewrites.blockwise import find_chains, in_blocks
from tgd.compiler.schedule.rewrites.broadcast_reductions import BroadcastReductions
from tgd.compiler.schedule.rewrites.matmuls import for_library, little_read
from tgd.compiler.schedule.rewrites.padding import with_stored_padding
from tgd.compiler.schedule.rewrites.split_reductions import split_reduction
from tgd.compiler.schedule.rewrites.transposes import along_sum
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.distribute import distribute
from tgd.compiler.shard.pieces import Shards, home


def prepare(order: list[UOp], wanted: Collection[UOp]) -> tuple[dict[UOp, Shards], list[UOp]]:
    """Each tensor's parts, as the nodes that hold their bytes, and all that has to be computed, in order."""
    shards = distribute(order, wanted)
    if chains := find_chains(_parts(shards), {storage_of(part) for node in wanted for part in shards[node].parts}):
        shards = _rewritten(shards, lambda node, done: in_blocks(chains[node], done) if node in chains else None)
    partial = little_read(_parts(shards), [part for node in wanted for part in shards[node].parts])
    broadcast_reductions = BroadcastReductions()

    def rewrite(old: UOp, done: Mapping[UOp, UOp]) -> UOp:
        """Applies each rewrite in turn. One takes a node whose sources are done, and gives that or a replacement."""
        node = _as_call(_on(old, done))
        node = broadcast_reductions.folded(node)
        node = with_stored_padding(node)
        node = along_sum(node)
        node = node if old in partial else for_library(node)
        return split_reduction(node)

    shards = _rewritten(shards, rewrite)
    order = _parts(shards)
    shards = {node: each._replace(parts=tuple(map(storage_of, each.parts))) for node, each in shards.items()}
    needed = toposort(part for node in wanted for part in shards[node].parts)
    return shards, [node for node in order if node in needed]


def _parts(shards: Mapping[UOp, Shards]) -> list[UOp]:
    return list(toposort(part for each in shards.values() for part in each.parts))


def _on(node: UOp, done: Mapping[UOp, UOp]) -> UOp:
    return node.with_src(tuple([done[source] for source in node.src]))


def _rewritten(
    shards: Mapping[UOp, Shards], change: Callable[[UOp, Mapping[UOp, UOp]], UOp | None]
) -> dict[UOp, Shards]:
    done: dict[UOp, UOp] = {}
    for node in _parts(shards):
        done[node] = _on(node, done) if (changed := change(node, done)) is None else changed
    return {node: each._replace(parts=tuple([done[part] for part in each.parts])) for node, each in shards.items()}


def _as_call(node: UOp) -> UOp:
    """The outputs of one custom kernel come to share one CALL, which gets memory of its own for each."""
    if node.op is not Op.CUSTOM:
        return node
    [kernel], sources = node.arg.kernels, list(node.src)
    for at in node.arg.outputs:
        old, note = node.src[at], (node.src, kernel, at)
        if storage_of(old).op is Op.EMPTY:
            sources[at] = UOp(Op.EMPTY, old.dtype, (), Place(old.shape, home(old), note))
        else:
            sources[at] = UOp(Op.OWN, old.dtype, (old,), note)
    return UOp(Op.OUTPUT, node.dtype, (UOp(Op.CALL, VOID, tuple(sources), kernel),), node.arg.position)
