"""Kernels that users write in the IR, as operations on tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tgd.client.lazy.nodes import as_ir
from tgd.client.lazy.values import output
from tgd.client.tensor.base import TensorBase
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir import derive
from tgd.compiler.ir.arguments import Custom, Split
from tgd.compiler.ir.equality import writing_kernel
from tgd.compiler.ir.ops import Op, Param
from tgd.compiler.ir.uop import Shape, UOp, toposort
from tgd.compiler.kernel.custom import adopt, outputs_of
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.distribute import distribute
from tgd.compiler.shard.pieces import part_shapes
from tgd.compiler.sizes import capacity


class CustomKernels:
    __slots__ = ()

    def custom_kernel(
        self: Self, *others: Self, fxn: Callable[..., UOp], grad_fxn: Callable[..., Sequence[Any]] | None = None
    ) -> list[Self]:
        """The tensors as a kernel of your own leaves them. Those that were given keep their values.

        `fxn` gets a UOp for each tensor, and returns the kernel: `out[i].store(a[i] + 1).end(i).sink()`, with
        `i = UOp.range(n, 0)`. On sharded tensors it is called for each device's parts.

        `grad_fxn` gets the gradient of each tensor that the kernel writes, and then all the tensors as it left them.
        It returns a gradient, or None, for each tensor.
        """
        tensors = (self, *others)
        if strange := [tensor for tensor in tensors if not isinstance(tensor, TensorBase)]:
            raise TypeError(f"a custom kernel takes tensors, not {type(strange[0]).__name__}")
        nodes = tuple(tensor._node for tensor in tensors)
        home = derive.device(Op.CUSTOM, nodes, None)
        count = len(home) if isinstance(home, tuple) else 1
        splits = _splits(tuple(as_ir(nodes))) if isinstance(home, tuple) else (None,) * len(nodes)
        parts = list(zip(*(part_shapes(node.shape, split, count) for node, split in zip(nodes, splits))))
        kernels = {shapes: adopt(_trace_kernel(fxn, nodes, shapes)) for shapes in dict.fromkeys(parts)}
        outputs = tuple(sorted({at for kernel in kernels.values() for at in outputs_of(kernel)}))
        if not outputs:
            raise ValueError("the kernel stores to none of its tensors")
        if any(splits) and (whole := [at for at in outputs if not splits[at]]):
            raise ValueError(
                f"each device would write its own values to tensor {whole[0]}, which is not split: shard it"
            )
        custom = Custom(tuple(kernels[shapes] for shapes in parts), splits, outputs, outputs[0], grad_fxn)
        return [self._wrap(output(nodes, custom, at)) for at in range(len(nodes))]


def _trace_kernel(fxn: Callable[..., UOp], nodes: Sequence[UOp], shapes: Sequence[Shape]) -> UOp:
    with writing_kernel():
        return fxn(*map(_pointer, range(len(nodes)), nodes, shapes))


def _pointer(position: int, node: UOp, shape: Shape) -> UOp:
    return UOp(Op.RESHAPE, node.dtype, (UOp(Op.PARAM, node.dtype, (), Param(position, capacity(shape))),), shape)


def _splits(nodes: tuple[UOp, ...]) -> tuple[Split | None, ...]:
    """As the tensors would come out. One with no value yet follows the first that it has the sizes for."""
    shards = distribute(list(toposort(nodes)), nodes)
    known = [(node, split) for node in nodes if (split := shards[node].split)]

    def split_of(node: UOp) -> Split | None:
        if shards[node].split or storage_of(node).op not in (Op.EMPTY, Op.FILL):
            return shards[node].split
        return next((s for other, s in known if node.shape[: s.axis + 1] == other.shape[: s.axis + 1]), None)

    return tuple(map(split_of, nodes))
