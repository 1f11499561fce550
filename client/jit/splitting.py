"""Splits off the part of a traced call that is the same at every call, and lays weights out for their products."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tgd.client.jit.precomputed import Precomputed, bring_up_to_date
from tgd.client.jit.recorder import Draw
from tgd.client.lazy.values import Detached, devices_of, is_unsent, mark, reshaped, stored
from tgd.client.tensor import Tensor
from tgd.compiler.heuristics.draft import is_narrow, is_native
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import Size, UOp, toposort
from tgd.compiler.schedule.fusion import must_store
from tgd.compiler.schedule.traits import Traits, find_traits
from tgd.compiler.sizes import capacity, product
from tgd.runtime.buffer import Buffer
from tgd.runtime.devices import DeviceInfo

_MANY_PIXELS = 128  # that fill vectors well, which are then stored whole


def split(
    roots: Sequence[UOp], inputs: Collection[UOp], weights: Mapping[UOp, Tensor]
) -> tuple[list[UOp], dict[UOp, Precomputed]]:
    """The roots, with placeholders for what can be computed beforehand, and the value for each of those.

    `inputs` and `weights` are the placeholders of the tensors that differ from call to call, and of the others.
    """
    roots = _with_panels(roots, inputs)
    order = list(toposort(roots))
    varying, forced = _varying(order, inputs), must_store(order)
    traits = find_traits(order, forced)

    def is_kept(node: UOp) -> bool:
        """A view, a mask or a broadcast is cheaper to work out where it is used than to read."""
        is_work = node.op not in (Op.BUFFER, Op.EMPTY) and node.device is not None and capacity(node.shape) > 0
        return is_work and node not in varying and not traits[node].is_transparent

    left = toposort(roots, lambda node: not is_kept(node))
    values = {node: Precomputed.of(node, weights) for node in left if is_kept(node)}
    # What the graph itself reads goes to its device first, so that a value made from it need not send it again.
    leaves = [node for node in left if node.op is Op.BUFFER and node not in varying]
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


def is_constant(node: UOp) -> bool:
    """Whether a node of a call that is being traced has its value already, as it is made of no stand-in's."""
    order = list(toposort([node]))
    leaves = (leaf for leaf in order if leaf.op is Op.BUFFER and not is_unsent(leaf))
    return node not in _varying(order, [leaf for leaf in leaves if not isinstance(leaf.arg.storage[0], Buffer)])


def _placeholder(value: UOp) -> UOp:
    return stored((object(),), value.shape, value.dtype, value.device, value.arg.split)


def _varying(order: Sequence[UOp], inputs: Collection[UOp]) -> set[UOp]:
    varying = set(inputs)
    for node in order:
        if not varying.isdisjoint(node.src) or _changes(node.arg):
            varying.add(node)
    return varying


def _changes(arg: object) -> bool:
    """Whether a node's argument holds a random key or a size that varies. A custom kernel counts too."""
    return isinstance(arg, Draw | UOp) or (isinstance(arg, tuple) and any(map(_changes, arg)))


def _with_panels(roots: Sequence[UOp], inputs: Collection[UOp]) -> list[UOp]:
    """Where a sum of products has one fixed operand, as a layer's matmul or convolution has, that one is packed."""
    order = list(toposort(roots))
    varying, traits = _varying(order, inputs), find_traits(order, must_store(order))
    split_up = _varying(order, [node for node in order if _is_split(node)])
    done: dict[UOp, UOp] = {}
    for node in order:
        done[node] = node.with_src(tuple([done[source] for source in node.src]))
        if node in varying and node.op is Op.FOLD and node.arg.op is Op.ADD and (terms := node.src[0]).op is Op.MUL:
            factors = list(done[terms].src)
            for at, (factor, other) in enumerate([terms.src, terms.src[::-1]]):
                if factor not in varying and factor not in split_up and _is_dense(factor, traits[factor]):
                    factors[at] = _packed(factor, other, node.arg.axes)
            done[node] = node.with_src((terms.with_src(tuple(factors)),))
    return [done[root] for root in roots]


def _is_split(node: UOp) -> bool:
    return node.op in (Op.BUFFER, Op.SHARD, Op.JOIN) and node.arg.split is not None


def _is_dense(node: UOp, traits: Traits) -> bool:
    """Whether storing it would take no more memory than it is made from."""
    is_repeated = traits.is_generated or traits.is_inflated or traits.footprint < capacity(node.shape)
    return node.device is not None and not is_repeated


def _packed(weight: UOp, other: UOp, summed: tuple[int, ...]) -> UOp:
    """The same value, stored in panels a few vectors wide, in the order in which a CPU's register tile reads them."""
    if weight.op is Op.CAST and weight.src[0].dtype.itemsize < weight.dtype.itemsize:
        return _packed(weight.src[0], other, summed).cast(weight.dtype)
    rank, info = max(len(weight.shape), len(other.shape)), devices_of(weight)[0].info
    shape, theirs = ((1,) * (rank - len(node.shape)) + node.shape for node in (weight, other))
    own = [axis for axis in range(rank) if axis not in summed and theirs[axis] == 1 and shape[axis] != 1]
    if info.kind != "cpu" or not own or product(shape[axis] for axis in summed) == 1:
        return weight
    axis, is_window = own[-1], len(summed) > 1 and shape[summed[-1]] != 1
    pixels = capacity(tuple(theirs[later] for later in range(axis, rank) if later not in summed))
    if not (width := _panel_width(info, shape[axis], is_window, pixels)):
        return weight
    panels = Tensor(weight).reshape(shape).unflatten(axis, (-1, width))
    inner = [*(at + (at > axis) for at in summed), axis + 1]
    layout = [at for at in range(rank + 1) if at not in inner] + inner
    return (
        panels.permute(layout).contiguous().permute([*map(layout.index, range(rank + 1))]).reshape(weight.shape)._node
    )


def _panel_width(info: DeviceInfo, outputs: Size, is_window: bool, pixels: int) -> int | None:
    """None where the kernel had better pack its other operand. `pixels` is how far apart the outputs are stored."""
    if is_window and is_narrow(info):
        return None
    if not is_window and is_native(info) and pixels >= _MANY_PIXELS:
        return None
    counts = (4, 2, 1) if is_native(info) and info.target.registers > 16 and pixels == 1 else (2, 1)
    return next((width for count in counts if outputs % (width := count * info.target.lanes) == 0), None)
