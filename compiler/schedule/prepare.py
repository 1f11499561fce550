"""Brings a graph to the form that fusion works on: on single devices, and with each operation in the shape to run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import VOID, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.schedule.rewrites.blocks import find_chains, in_blocks
from tgd.compiler.schedule.rewrites.matmuls import for_library, little_read
from tgd.compiler.schedule.rewrites.padding import with_stored_padding
from tgd.compiler.schedule.rewrites.repeats import Repeats
from tgd.compiler.schedule.rewrites.stages import in_stages
from tgd.compiler.schedule.rewrites.transposes import along_sum
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.distribute import distribute
from tgd.compiler.shard.pieces import Spread, home


def prepare(order: list[UOp], wanted: Collection[UOp]) -> tuple[dict[UOp, Spread], list[UOp]]:
    """Each tensor's parts, as the nodes that hold their bytes, and all that has to be computed, in order."""
    spreads = distribute(order, wanted)
    if chains := find_chains(_parts(spreads), {storage_of(part) for node in wanted for part in spreads[node].parts}):
        spreads = _rewritten(spreads, lambda node, done: in_blocks(chains[node], done) if node in chains else None)
    repeats = Repeats()
    partial = little_read(_parts(spreads), [part for node in wanted for part in spreads[node].parts])

    def shaped(node: UOp, done: Mapping[UOp, UOp]) -> UOp:
        new = along_sum(with_stored_padding(repeats.folded(_as_call(_on(node, done)))))
        return in_stages(new if node in partial else for_library(new))

    spreads = _rewritten(spreads, shaped)
    order = _parts(spreads)
    spreads = {node: spread._replace(parts=tuple(map(storage_of, spread.parts))) for node, spread in spreads.items()}
    needed = toposort(part for node in wanted for part in spreads[node].parts)
    return spreads, [node for node in order if node in needed]


def _parts(spreads: Mapping[UOp, Spread]) -> list[UOp]:
    return list(toposort(part for spread in spreads.values() for part in spread.parts))


def _on(node: UOp, done: Mapping[UOp, UOp]) -> UOp:
    return node.with_src(tuple([done[source] for source in node.src]))


def _rewritten(
    spreads: Mapping[UOp, Spread], change: Callable[[UOp, Mapping[UOp, UOp]], UOp | None]
) -> dict[UOp, Spread]:
    done: dict[UOp, UOp] = {}
    for node in _parts(spreads):
        done[node] = _on(node, done) if (changed := change(node, done)) is None else changed
    return {
        node: spread._replace(parts=tuple([done[part] for part in spread.parts])) for node, spread in spreads.items()
    }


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
