"""Stores the padded input of a large window on the CPU back end. A mask on each load costs more than that copy."""

from __future__ import annotations

from tgd.compiler.heuristics.builder import is_native
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.shard.pieces import home
from tgd.compiler.sizes import capacity

_LARGE = 1 << 17  # elements, over all windows


def with_stored_padding(node: UOp) -> UOp:
    if node.op is not Op.WINDOW or (padded := node.src[0]).op is not Op.PAD or node.device is None:
        return node
    if not is_native(home(node).info) or capacity(node.shape) < max(_LARGE, capacity(padded.shape)):
        return node
    return node.with_src((UOp(Op.CONTIGUOUS, padded.dtype, (padded,)),))
