"""Values that are computed ahead of a graph's replays, and again when a tensor that they are made from changes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tgd.client.cluster.connections.locks import unlocked
from tgd.client.cluster.uploads import send_all
from tgd.client.jit.pytrees import Identity
from tgd.client.lazy.nodes import as_lazy
from tgd.client.lazy.plans import Planner
from tgd.client.lazy.values import (
    Detached,
    buffers_of,
    devices_of,
    is_computed,
    is_unsent,
    mark,
    reshaped,
    stored,
    upload_of,
)
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.schedule.structure import flatten, storage_of
from tgd.compiler.shard.pieces import size_in_bytes

_BATCHES = 16  # a batch's results take at most this share of a device's memory, as its sources need room beside them


class Precomputed:
    """`recipe` makes the value from constants, and from the tensors that `sources` gives for its placeholders."""

    def __init__(self, recipe: UOp, leaves: Sequence[UOp], weights: Mapping[UOp, Tensor]) -> None:
        self.recipe = self.node = recipe  # once it is computed, the node is a BUFFER
        self.made_from: list[object] | None = None
        # A graph can stay cached after a tensor of its is gone. It is never replayed again, so the value can go.
        forget = functools.partial(_forget, weakref.ref(self))
        self.sources = {leaf: weakref.ref(weights[leaf], forget) for leaf in leaves if leaf in weights}
        self._constants = [leaf for leaf in leaves if leaf not in weights]

    @staticmethod
    def of(recipe: UOp, weights: Mapping[UOp, Tensor]) -> Precomputed:
        """Graphs that need the same value share it, so a model's weights are packed once for all shapes of input."""
        flat = flatten([recipe])
        leaves = [node for node in flat.positions if node.op is Op.BUFFER]
        origins = tuple([Identity(weights.get(leaf, leaf)) for leaf in leaves])
        fresh = Precomputed(recipe, leaves, weights)
        planner = Planner.of(devices_of(recipe)[0])
        with planner.lock:
            shared: Precomputed = planner.precomputed.setdefault(
                (flat.entries, *flat.arguments.values(), origins), fresh
            )
        return shared

    def tensors(self) -> list[Tensor]:
        """A graph is only replayed while they all exist."""
        return [tensor for ref in self.sources.values() if (tensor := ref()) is not None]

    def versions(self) -> list[object]:
        """A tensor changes by getting another node, or by a write to its memory."""
        nodes = [*(tensor._own_node for tensor in self.tensors()), *self._constants]
        held = (leaf for leaf in map(storage_of, nodes) if leaf.op is Op.BUFFER and not is_unsent(leaf))
        return [*map(weakref.ref, nodes), *((b.base or b)._version for leaf in held for b in buffers_of(leaf))]


def _forget(ref: weakref.ref[Precomputed], _: object) -> None:
    if value := ref():
        value.node = value.recipe


def bring_up_to_date(values: Iterable[Precomputed]) -> None:
    if stale := [value for value in dict.fromkeys(values) if value.made_from != value.versions()]:
        unlocked(functools.partial(_compute, stale))


def _compute(stale: list[Precomputed]) -> None:
    if lazy := [tensor for value in stale for tensor in value.tensors() if not is_computed(tensor._own_node)]:
        Tensor.realize(*lazy)
    for batch in _batches(sorted(stale, key=lambda value: -size_in_bytes(value.recipe))):
        results = _applied(batch)
        Tensor.realize(*results)
        for value, result in zip(batch, results):
            value.node, value.made_from = as_lazy(storage_of(result._own_node)).make_read_only(), value.versions()


def _batches(values: list[Precomputed]) -> Iterator[list[Precomputed]]:
    batch: list[Precomputed] = []
    size = 0
    for value in values:
        batch.append(value)
        size += size_in_bytes(value.recipe)
        if value is values[-1] or size * _BATCHES >= devices_of(value.recipe)[0].memory_total:
            yield batch
            batch, size = [], 0


def _applied(values: list[Precomputed]) -> list[Tensor]:
    """The recipes on the present values of their sources, with no gradient to follow them."""
    sources = {node: tensor for value in values for node, tensor in zip(value.sources, value.tensors())}
    done: dict[UOp, UOp] = {}
    for node in toposort(value.recipe for value in values):
        if node.op is Op.BUFFER:
            leaf = _uploaded_for_now(storage_of(sources[node]._own_node) if node in sources else node)
            # The mark keeps the result apart from its recipe, which computing it would otherwise overwrite.
            done[node] = reshaped(mark(leaf, Detached(Lineage.NONE)), node.shape)
        else:
            inner = tuple([done[source] for source in node.src])
            done[node] = inner[0] if node.op is Op.MARK else node.with_src(inner)
    return [Tensor(done[value.recipe]) for value in values]


def _uploaded_for_now(leaf: UOp) -> UOp:
    """What is still in a file goes to its device for this computation alone, and takes no memory there afterwards."""
    if not is_unsent(leaf):
        return leaf
    [buffers] = send_all([upload_of(leaf, leaf.arg)])
    return stored(buffers, leaf.shape, leaf.dtype, leaf.device, leaf.arg.split)
