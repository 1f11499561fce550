"""A small tensor that is one number all over is worked out on the client and sent, which takes no kernel."""

from __future__ import annotations

import numpy as np

from tgd.client.cluster import Device
from tgd.client.lazy.nodes import as_lazy
from tgd.client.lazy.values import set_result
from tgd.compiler.constant_folding import evaluate
from tgd.compiler.ir.ops import ARITHMETIC, IDENTITIES, Lineage, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.structure import FlatGraph, storage_of
from tgd.compiler.shard.pieces import size_in_bytes
from tgd.compiler.sizes import capacity, is_static
from tgd.runtime.dtypes import Number

_SMALL = 1 << 16  # bytes; a device fills more than this sooner than it is sent
_KEEPING = IDENTITIES | {Op.FILL, Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.SLICE, Op.WINDOW}


def upload_constants(roots: list[UOp], flat: FlatGraph) -> bool:
    """Whether any root was one. A graph that holds data is left to the compiler: it needs a program anyway."""
    if any(node.op is Op.BUFFER for node in flat.positions):
        return False
    values: dict[UOp, Number | None] = {}
    for node in flat.positions:
        sources = [source.arg if source.op is Op.SCALAR else values[source] for source in node.src]
        known = [value for value in sources if value is not None]
        values[node] = _value(node, known) if len(known) == len(sources) and is_static(node.shape) else None
    nodes = [node for node in dict.fromkeys(map(storage_of, roots)) if values[node] is not None and _is_sendable(node)]
    for node in nodes:
        assert isinstance(node.device, Device)
        buffer = node.device.alloc(size_in_bytes(node), as_lazy(node).origin)
        buffer.write(np.full(capacity(node.shape), values[node], node.dtype.dtype))
        set_result(node, (buffer,), None, keeps_past=False)
    return bool(nodes)


def _is_sendable(node: UOp) -> bool:
    return isinstance(node.device, Device) and 0 < size_in_bytes(node) <= _SMALL and node.lineage is Lineage.NONE


def _value(node: UOp, sources: list[Number]) -> Number | None:
    if node.op in ARITHMETIC:
        return evaluate(node, sources)
    if node.op is Op.CONST or (node.op is Op.SIZE and isinstance(node.arg, int)):
        return node.dtype.convert(node.arg)
    if node.op is not Op.FOLD:
        return sources[0] if node.op in _KEEPING else None
    if not is_static(node.src[0].shape) or not (count := capacity(node.src[0].shape) // max(capacity(node.shape), 1)):
        return None
    if node.arg.op is Op.ADD:
        return node.dtype.convert(sources[0] * count)
    return sources[0] if node.arg.op is not Op.MUL or sources[0] == 1 else None
