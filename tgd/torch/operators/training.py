"""The operators behind losses, fused optimizers and the scaling of gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tgd.client.tensor import Tensor
from tgd.torch.lazy.templates import Context
from tgd.torch.operators.indexing import checked
from tgd.torch.operators.table import composes, lowers, replaces

Tensors = Sequence[torch.Tensor]
_NONE, _MEAN = 0, 1  # reductions


def _class_weights(context: Context, labels: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    counts = context.tensor(1, context.exact) if weight is None else weight.cast(context.exact)[labels]
    return labels.eq(ignored).where(0, counts)


@lowers("nll_loss_forward nll_loss2d_forward")
def _label_loss(context: Context, x: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    axis, labels = min(x.ndim - 1, 1), labels.long().reshape(*x.shape[:1][: x.ndim - 1], *x.shape[2:])
    checked(context, "the target of a loss", labels.eq(ignored).where(0, labels), x.shape[axis])
    counts, picked = _class_weights(context, labels, weight, ignored), x.gather(axis, labels.unsqueeze(axis))
    losses = labels.eq(ignored).where(0, -picked.squeeze(axis).cast(context.exact) * counts)
    if reduction == _NONE:
        return losses, 0 if axis else counts
    return losses.sum() / counts.sum() if reduction == _MEAN else losses.sum(), counts.sum()


@lowers("nll_loss_backward nll_loss2d_backward")
def _label_loss_backward(
    context: Context, gradient: Tensor, x: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int, total: Any
) -> Tensor:
    """By a comparison, which fuses into the gradient of the softmax. A scatter would not."""
    axis, labels = min(x.ndim - 1, 1), labels.long().reshape(*x.shape[:1][: x.ndim - 1], *x.shape[2:])
    slopes = -gradient.cast(context.exact) * _class_weights(context, labels, weight, ignored)
    slopes = labels.eq(ignored).where(0, slopes / total if reduction == _MEAN else slopes).reshape(labels.shape)
    return x._positions(axis).eq(labels.unsqueeze(axis)).where(slopes.unsqueeze(axis), 0)


def _assign(target: torch.Tensor, value: torch.Tensor, is_skipped: torch.Tensor | None) -> None:
    target.copy_(value if is_skipped is None else torch.where(is_skipped.reshape(()) != 0, target, value))


def _adam(
    decouples_decay: bool,
    parameters: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    for at, (parameter, gradient, step) in enumerate(zip(parameters, gradients, steps)):
        exact = torch.promote_types(parameter.dtype, torch.float32)
        if grad_scale is not None:
            _assign(gradient, gradient / grad_scale.reshape(()), found_inf)
        value, slope = parameter.to(exact), gradient.to(exact) * (-1 if maximize else 1)
        if decouples_decay:
            value = value * (1 - lr * weight_decay)
        elif weight_decay:
            slope = slope + value * weight_decay
        mean, square = means[at].to(exact).lerp(slope, 1 - beta1), squares[at].to(exact).lerp(slope * slope, 1 - beta2)
        _assign(means[at], mean, found_inf)
        _assign(squares[at], square, found_inf)
        if amsgrad:
            _assign(peaks[at], square := torch.maximum(peaks[at], square), found_inf)
        first, second = (-torch.expm1(step * torch.full_like(step, beta - 1).log1p()) for beta in (beta1, beta2))
        _assign(parameter, value - lr / first * mean / (square.sqrt() / second.sqrt() + eps), found_inf)


replaces("_fused_adam_.default _fused_adam_.tensor_lr")(functools.partial(_adam, False))
replaces("_fused_adamw_.default _fused_adamw_.tensor_lr")(functools.partial(_adam, True))


@replaces("_amp_foreach_non_finite_check_and_unscale_.default")
def _unscale(gradients: Tensors, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.reshape(()))


@composes("_amp_update_scale_.default")
def _update_scale(scale: Any, streak: Any, found_inf: Any, growth: float, backoff: float, interval: int) -> Any:
    has_failed = found_inf.reshape(()) != 0
    is_due = ~has_failed & (streak + 1 == interval)
    grown = torch.where(is_due & (scale * growth).isfinite(), scale * growth, scale)
    streak.copy_(torch.where(has_failed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(has_failed, scale * backoff, grown))
