"""Backward operators that PyTorch does not decompose. tgd's autograd derives each from its forward operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._decomp import decomposition_table

from tgd.client.tensor import Tensor
from tgd.torch.lazy.templates import Context
from tgd.torch.lazy.tracing import call
from tgd.torch.operators.table import aten, exemplifies, lowers


def gradients(function: Callable[..., Tensor], gradient: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    return result.gradient(*leaves, gradient=gradient.cast(result.dtype).reshape(result.shape), materialize_grads=True)


def _of_resizing(name: str) -> None:
    @lowers(f"{name}_backward")
    def lowering(context: Context, gradient: Tensor, size: Any, input_shape: Any, *settings: Any) -> Any:
        zeros, forward = context.tensor(0, context.exact).expand(context.shape), getattr(aten, name).default
        return gradients(lambda x: call(context, forward, x, size, *settings), gradient, zeros)


def _of(name: str, forward: Any, operands: int = 1, unused: int = 0) -> None:
    """The backward operator takes a gradient, the forward one's arguments, and then `unused` more."""

    @lowers(name)
    def lowering(context: Context, gradient: Tensor, *args: Any) -> Any:
        settings = args[operands : len(args) - unused]
        return gradients(lambda *inputs: call(context, forward, *inputs, *settings), gradient, *args[:operands])


for _rank in (1, 2, 3):
    _of_resizing(f"upsample_nearest{_rank}d")
    _of_resizing(f"_upsample_nearest_exact{_rank}d")
    _of(f"replication_pad{_rank}d_backward", getattr(aten, f"replication_pad{_rank}d").default)
for _name in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d"):
    _of_resizing(f"upsample_{_name}")
_of("grid_sampler_2d_backward", aten.grid_sampler_2d.default, operands=2, unused=1)
_of("multi_margin_loss_backward", decomposition_table[aten.multi_margin_loss.default])
_of("multilabel_margin_loss_backward", lambda *args: aten.multilabel_margin_loss_forward(*args)[0], unused=1)
exemplifies("multi_margin_loss_backward multilabel_margin_loss_backward")(lambda _, x, *rest: x.new_empty(x.shape))


def _distances(a: Tensor, b: Tensor, p: float) -> Any:
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p, -1) if a.shape[-1] else 0


lowers("_cdist_forward")(lambda context, a, b, p, mode: _distances(a.cast(context.exact), b.cast(context.exact), p))


@lowers("_cdist_backward")
def _distances_backward(context: Context, gradient: Tensor, a: Tensor, b: Tensor, p: float, found: Tensor) -> Any:
    if not gradient.numel():
        return 0
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    return (gradient.unsqueeze(-1) * _slope_of_norm(gaps, found.unsqueeze(-1), p)).sum(-2)


def _slope_of_norm(x: Tensor, norm: Tensor, p: float) -> Tensor:
    if p in (0, 1, float("inf")):
        return x.sign() * (x.abs().eq(norm) if p > 1 else p)
    return (x.eq(0) | norm.eq(0)).where(0, x.sign() * (x.abs() / norm) ** (p - 1))
