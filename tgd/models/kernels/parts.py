"""Takes a split tensor apart and puts it together again, so that each device runs the kernels that it would alone.

Neither moves any data.
"""

from __future__ import annotations

from collections.abc import Sequence

from tgd.client.tensor import Tensor
from tgd.compiler.ir.arguments import Sharding, Split
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp


def parts_of(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    """Of a tensor that is whole on each of its devices, or split in this very way."""
    return [part.to(device) for part, device in zip(x.split(list(sizes), axis), x.device)]


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis %= parts[0].ndim
    split = Split(axis, tuple(int(part.shape[axis]) for part in parts))
    sharding = Sharding(tuple(part.device for part in parts), split)
    return Tensor(UOp(Op.JOIN, parts[0].dtype, tuple(part._node for part in parts), sharding))
