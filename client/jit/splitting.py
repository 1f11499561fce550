"""Splits off the part of a traced call that is the same at every call."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tgd.client.jit.precomputed import Precomputed, bring_up_to_date
from tgd.client.jit.varying import varying_nodes
from tgd.client.jit.weight_packing import with_packed_weights
from tgd.client.lazy.values import Detached, is_unsent, mark, reshaped, stored
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.schedule.fusion import must_store
from tgd.compiler.schedule.traits import find_traits
from tgd.compiler.sizes import capacity
from tgd.runtime.buffer import Buffer


def split(
    roots: Sequence[UOp], inputs: Collection[UOp], weights: Mapping[UOp, Tensor]
) -> tuple[list[UOp], dict[UOp, Precomputed]]:
    """The roots, with placeholders for what can be computed beforehand, and the value for each of those.

    `inputs` and `weights` are the placeholders of the tensors that differ from call to call, and of the others.
    """
    roots, left, kept = fixed_work(roots, inputs)
    values = {node: Precomputed.of(node, weights) for node in kept}
    # What the graph itself reads goes to its device first, so that a value made from it need not send it again.
    leaves = [node for node in left if node.op is Op.BUFFER and node not in inputs]
    if read := [weights[node] if node in weights else Tensor(node) for node in leaves]:
        Tensor.realize(*read)
    bring_up_to_date(values.values())
    placeholders = {value: _placeholder(value.node) for value in values.values()}
    done: dict[UOp, UOp] = {}
    for node in left:
        if node in values:
            done[node] = reshaped(placeholders[values[node]], node.shape)
            done[node] = mark(done[node], Detached(node.lineage)) if node.lineage > Lineage.NONE else done[node]
        else:
            done[node] = node.with_src(tuple([done[source] for source in node.src]))
    return [done[root] for root in roots], {node: value for value, node in placeholders.items()}


def fixed_work(roots: Sequence[UOp], inputs: Collection[UOp]) -> tuple[list[UOp], list[UOp], list[UOp]]:
    """The roots with their weights packed, the nodes that each call needs, and those of them to compute beforehand."""
    roots = with_packed_weights(roots, inputs)
    order = list(toposort(roots))
    varying, traits = varying_nodes(order, inputs), find_traits(order, must_store(order))

    def is_kept(node: UOp) -> bool:
        """A view, a mask or a broadcast is cheaper to work out where it is used than to read."""
        is_work = node.op not in (Op.BUFFER, Op.EMPTY) and node.device is not None and capacity(node.shape) > 0
        return is_work and node not in varying and not traits[node].is_transparent

    left = list(toposort(roots, lambda node: not is_kept(node)))
    return roots, left, list(filter(is_kept, left))


def is_constant(node: UOp) -> bool:
    """Whether a node of a call that is being traced has its value already, as it is made of no stand-in's."""
    order = list(toposort([node]))
    leaves = (leaf for leaf in order if leaf.op is Op.BUFFER and not is_unsent(leaf))
    return node not in varying_nodes(order, [leaf for leaf in leaves if not isinstance(leaf.arg.storage[0], Buffer)])


def _placeholder(value: UOp) -> UOp:
    return stored((object(),), value.shape, value.dtype, value.device, value.arg.split)
