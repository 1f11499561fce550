"""The nodes at the edge of a lazy graph: stored values, scalars, and the marks that autograd leaves."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

from msgspec import Struct

from tgd.client.cluster import Cluster, Device
from tgd.client.cluster.connections.locks import Lock, unlocked
from tgd.client.cluster.uploads import OnSent, Upload, send_all
from tgd.client.lazy.nodes import Hold, LazyNode, as_lazy
from tgd.compiler.ir.arguments import Custom, Split, Stored
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import Shape, UOp
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.sizes import capacity
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import DType, Number
from tgd.runtime.files.views import Extent


class Detached(Struct, frozen=True, eq=False):
    """Gradients stop here."""

    lineage: Lineage


class GradientLeaf(Struct, frozen=True, eq=False):
    """The value of a tensor that wants its gradient."""

    tensor: weakref.ref[Any]
    lineage: Lineage = Lineage.LIVE


class History(Struct, frozen=True, eq=False):
    """How a value that now has a buffer was computed."""

    past: Hold
    lineage: Lineage = Lineage.LIVE


class DifferentiableForm(Struct, frozen=True, eq=False):
    """Makes, on demand, the same value in operations that have gradients. It gives None once it is too late."""

    make: Callable[[], Hold | None]
    lineage: Lineage = Lineage.NONE


class Copy(Struct, frozen=True, eq=False):
    """A clone of a leaf. It has a gradient of its own, which passes on to the first of `originals` that is left."""

    originals: tuple[weakref.ref[UOp], ...]
    lineage: Lineage = Lineage.NONE


DETACHED = Detached(Lineage.NONE)
OVERWRITTEN = Detached(Lineage.NONE)


def mark(node: UOp, note: Detached | GradientLeaf | DifferentiableForm | Copy) -> LazyNode:
    return LazyNode(Op.MARK, node.dtype, (node,), note)


def copied(node: UOp) -> UOp:
    """The same value. If a gradient can be asked for it with no flag, it is a node of its own."""
    if isinstance(node.arg, Copy):  # marks on marks would pile up in a loop
        return mark(node.src[0], Copy((weakref.ref(node), *(ref for ref in node.arg.originals if ref() is not None))))
    is_leaf = node.op is Op.BUFFER or isinstance(node.arg, Detached)
    is_target = is_leaf and node.dtype.is_float and node.lineage is Lineage.NONE
    return mark(node, Copy((weakref.ref(node),))) if is_target else node


def detached(node: UOp) -> UOp:
    """The same value, as a leaf of its own."""
    while isinstance(node.arg, Detached | Copy):
        node = node.src[0]
    return mark(node, Detached(Lineage.NONE))


def stored(
    storage: object, shape: Shape, dtype: DType, device: Any, split: Split | None = None, is_result: bool = False
) -> LazyNode:
    """`storage` is a tuple with a Buffer for each device, or the Extent that will be sent when it is first needed."""
    return LazyNode(Op.BUFFER, dtype, (), _stored(storage, shape, device, split, is_result))


def _stored(storage: object, shape: Shape, device: Any, split: Split | None, is_result: bool) -> Stored:
    # A result may be in an old buffer. So it takes the number that a new one would have had.
    computed_at = next((device[0] if isinstance(device, tuple) else device)._pool.handles) if is_result else 0
    return Stored(shape, device, storage, split, computed_at)


def reshaped(node: UOp, shape: Shape) -> UOp:
    if node.op is Op.RESHAPE:
        node = node.src[0]
    return node if node.shape == shape else LazyNode(Op.RESHAPE, node.dtype, (node,), shape)


def scalar(value: Number, dtype: DType) -> UOp:
    """A kernel's argument, so that a new value costs no compile. Those that a driver can fold are constants."""
    value = dtype.convert(value)
    is_special = value in (0, 1, -1) or not math.isfinite(value)
    return UOp(Op.CONST if is_special else Op.SCALAR, dtype, (), value)


def output(tensors: tuple[UOp, ...], custom: Custom, position: int) -> UOp:
    """One of the tensors, as a custom kernel leaves it."""
    if position not in custom.outputs:
        return tensors[position]
    return LazyNode(Op.CUSTOM, tensors[position].dtype, tensors, custom._replace(position=position))


def devices_of(node: UOp) -> tuple[Device, ...]:
    return cast(tuple[Device, ...], node.device if isinstance(node.device, tuple) else (node.device,))


def cluster_lock(cluster: Cluster) -> Lock:
    """It is held from looking at who holds a graph's nodes until they have their results."""
    lock: Lock = cluster._caches.get(Lock) or cluster._caches.setdefault(Lock, Lock())
    return lock


def is_computed(node: UOp) -> bool:
    return storage_of(node).op is Op.BUFFER


def is_differentiable(node: UOp) -> bool:
    """Whether a gradient may yet be taken through this operation to its sources."""
    return node.lineage is Lineage.LIVE and node.op is not Op.MARK


def is_unsent(node: UOp) -> bool:
    return node.op is Op.BUFFER and not isinstance(node.arg.storage, tuple)


def buffers_of(node: UOp) -> tuple[Buffer, ...]:
    """Those of a BUFFER node, by device."""
    if not isinstance(node.arg.storage, tuple):
        send_unsent([node := storage_of(as_lazy(node))])
    buffers: tuple[Buffer, ...] = node.arg.storage
    return buffers


def send_unsent(nodes: Iterable[UOp], on_sent: OnSent | None = None) -> None:
    """Gives these BUFFER nodes buffers, if they have none. Other threads go on meanwhile."""
    if unsent := [node for node in nodes if is_unsent(node)]:
        unlocked(lambda: _send(unsent, on_sent))


def upload_of(node: UOp, stored: Stored) -> Upload:
    """For the argument of a node that `is_unsent`."""
    contents, split = cast(Extent, stored.storage), stored.split
    if split is None:
        return Upload(contents, devices_of(node))
    return Upload(contents, devices_of(node), split.sizes, capacity(stored.shape[: split.axis]))


def _send(nodes: list[UOp], on_sent: OnSent | None) -> None:
    clusters: dict[Cluster, dict[UOp, Upload]] = {}
    for node in nodes:
        if isinstance(arg := node.arg, Stored) and not isinstance(arg.storage, tuple):
            clusters.setdefault(Cluster.of(devices_of(node)[0]), {})[node] = upload_of(node, arg)
    for cluster, uploads in clusters.items():
        sent = send_all(list(uploads.values()), on_sent)
        with cluster_lock(cluster):
            for node, buffers in zip(uploads, sent):
                if is_unsent(node):  # or another thread has been faster, and may have updated its buffers in place
                    as_lazy(node).replace_form(Op.BUFFER, (), node.arg._replace(storage=buffers), node.lineage)


def split_of(node: UOp) -> tuple[Split, Shape] | None:
    """How a computed value is split over its devices, and the shape that it was stored in."""
    storage = storage_of(node)
    return (storage.arg.split, storage.shape) if storage.op is Op.BUFFER and storage.arg.split else None


def set_result(node: UOp, buffers: tuple[Buffer, ...], split: Split | None, keeps_past: bool) -> None:
    """Gives a node its result. With `keeps_past`, a gradient can still be taken through it."""
    node = as_lazy(node)
    result = _stored(buffers, node.shape, node.device, split, is_result=True)
    if keeps_past:
        # A node whose form was replaced has left the table of equal expressions, so building it again gives a twin.
        op, src, arg = node.op, node.src, node.arg
        node.replace_form(op, src, arg, node.lineage)
        past = Hold(LazyNode(op, node.dtype, src, arg))
        node.replace_form(Op.MARK, (LazyNode(Op.BUFFER, node.dtype, (), result),), History(past), Lineage.LIVE)
    else:
        lineage = Lineage.NONE if node.lineage is Lineage.LIVE else node.lineage  # only seen through a detach()
        node.replace_form(Op.BUFFER, (), result, lineage)


def hand_over(old: UOp, new: UOp) -> None:
    """Notes that an update has taken a buffer that nothing held.

    Another thread may have read the tensor just before it was assigned to. It then goes on with the new value.
    """
    as_lazy(old).replace_form(Op.MARK, (reshaped(storage_of(new), old.shape),), OVERWRITTEN, Lineage.NONE)
