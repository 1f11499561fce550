"""Lays out the weights of a traced call in panels, in the order in which their products read them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tgd.client.jit.varying import varying_nodes
from tgd.client.lazy.values import devices_of
from tgd.client.tensor import Tensor
from tgd.compiler.heuristics.builder import is_narrow, is_native
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Size, UOp, toposort
from tgd.compiler.schedule.fusion import must_store
from tgd.compiler.schedule.traits import Traits, find_traits
from tgd.compiler.sizes import capacity, product
from tgd.runtime.devices import DeviceInfo

_MANY_PIXELS = 128  # that fill vectors well, which are then stored whole


def with_packed_weights(roots: Sequence[UOp], inputs: Collection[UOp]) -> list[UOp]:
    """Where a sum of products has one fixed operand, as a layer's matmul or convolution has, that one is packed."""
    order = list(toposort(roots))
    varying, traits = varying_nodes(order, inputs), find_traits(order, must_store(order))
    split_up = varying_nodes(order, [node for node in order if _is_split(node)])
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
