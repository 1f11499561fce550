"""Normalisations, attention and losses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from tgd.client.tensor.base import Axes
from tgd.client.tensor.mixin import Self
from tgd.runtime import dtypes

_LEAST_VARIANCE = 1e-12


class Networks:
    __slots__ = ()

    def sequential(self: Self, layers: Iterable[Callable[[Self], Self]]) -> Self:
        """Passes this tensor through each of the layers in turn."""
        return functools.reduce(lambda x, layer: layer(x), layers, self)

    def layernorm(self: Self, axis: Axes = -1, eps: float = 1e-5) -> Self:
        """Shifts and scales to a mean of 0 and a variance of 1 over `axis`. It has no weights."""
        return self._upcasting(lambda x: (x - x.mean(axis, keepdim=True)).rmsnorm(axis, eps))

    def rmsnorm(self: Self, axis: Axes = -1, eps: float = 1e-6) -> Self:
        """Divides by the root of the mean square over `axis`. It has no weights."""
        return self._upcasting(lambda x: x * (x.square().mean(axis, keepdim=True) + eps).rsqrt())

    def batchnorm(self: Self, weight: Self | None, bias: Self | None, mean: Self, invstd: Self, axis: Axes = 1) -> Self:
        """`(self - mean) * invstd * weight + bias`, where those four have a value for each position along `axis`."""
        axes = self._axes(axis)
        shape = [size if at in axes else 1 for at, size in enumerate(self.shape)]
        result = (self - mean.reshape(shape)) * invstd.reshape(shape)
        result = result if weight is None else result * weight.reshape(shape)
        return result if bias is None else result + bias.reshape(shape)

    def normalize(self: Self, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Self:
        """Divides each vector along `dim` by its `p`-norm, or by `eps` if that is greater."""
        return self._upcasting(lambda x: x / x.norm(p, dim, keepdim=True).clamp(eps))

    def scaled_dot_product_attention(
        self: Self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
        scale: float | None = None,
    ) -> Self:
        """`softmax(self @ key.transpose(-1, -2) * scale) @ value`, where this tensor holds the queries.

        `scale` defaults to one over the root of the last axis' size. A mask of bools says where to attend, and one of
        floats is added to the scores. A row with nothing to attend to is zero. With `enable_gqa`, several query heads
        share each key head.
        """
        if enable_gqa:
            heads, shared = self._static_size(self._axis(-3), "attention"), key._static_size(key._axis(-3), "attention")
            if heads % shared:
                raise ValueError(f"{heads} query heads cannot share {shared} key heads evenly")
            key, value = (x.repeat_interleave(heads // shared, -3) for x in (key, value))
        if is_causal and attn_mask is not None:
            raise ValueError("give attn_mask or is_causal, not both")
        exact = dtypes.promote(self.dtype, dtypes.float32)
        scores = self.dot(key.transpose(-1, -2), exact) * (int(self.shape[-1]) ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = scores._distance_from_diagonal() <= 0
        if attn_mask is not None:
            scores = attn_mask.where(scores, -math.inf) if attn_mask.dtype is dtypes.bool else scores + attn_mask
        peak = scores._softmax_shift(-1)
        powers = (scores - peak.eq(-math.inf).where(0, peak)).exp()
        total = powers.sum(-1, keepdim=True)
        weights = powers / total.eq(0).where(1, total)
        return weights.dropout(dropout_p).dot(value, exact).cast(self.dtype)

    def _reduce_loss(self: Self, reduction: str, total_weight: Self | None = None) -> Self:
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction is "mean", "sum" or "none", not {reduction!r}')
        if reduction == "mean":
            return self.mean() if total_weight is None else self.sum() / total_weight
        return self.sum() if reduction == "sum" else self

    def _checked_target(self: Self, target: Self) -> Self:
        """Broadcasting here is nearly always a mistake."""
        if target.shape != self.shape:
            raise ValueError(f"a target of shape {target.shape} does not fit predictions of shape {self.shape}")
        return target

    def mse_loss(self: Self, Y: Self, reduction: str = "mean") -> Self:
        """The squared difference from the target `Y`. As in each loss, `reduction` is "mean", "sum" or "none"."""
        return (self - self._checked_target(Y)).square()._reduce_loss(reduction)

    def l1_loss(self: Self, Y: Self, reduction: str = "mean") -> Self:
        """The absolute difference from the target `Y`."""
        return (self - self._checked_target(Y)).abs()._reduce_loss(reduction)

    def huber_loss(self: Self, Y: Self, reduction: str = "mean", delta: float = 1.0) -> Self:
        """Half the squared difference from the target `Y` up to a difference of `delta`, and linear beyond it."""
        size = (self - self._checked_target(Y)).abs()
        near = size.clamp(max_=delta)  # or an infinite error would make the square's gradient NaN
        return (size < delta).where(0.5 * near * near, delta * (size - 0.5 * delta))._reduce_loss(reduction)

    def binary_crossentropy(self: Self, Y: Self, reduction: str = "mean") -> Self:
        """The binary cross-entropy of these probabilities and the targets `Y`.

        As in PyTorch, a logarithm stops at -100, and the gradient's denominator p(1 - p) at 1e-12.
        """
        predictions, target = self._promoted_with(self._checked_target(Y))

        def losses(p: Self) -> Self:
            y, fixed = target.cast(p.dtype), p.detach()
            variance = fixed * (1 - fixed)
            is_steep = variance < _LEAST_VARIANCE
            inner = is_steep.where(fixed, p)
            value = -(y * inner.log().maximum(-100) + (1 - y) * (-inner).log1p().maximum(-100))
            # These two are zero. They carry the slopes that `value` lacks: the target's is infinite at 0 and 1.
            along_p = is_steep.where((p - fixed) * (fixed - y.detach()) / _LEAST_VARIANCE, 0)
            along_y = variance.eq(0).where(y - y.detach(), 0).sqrt() * (1 - 2 * fixed)
            return value + along_p + along_y

        return predictions._upcasting(lambda p: losses(p)._reduce_loss(reduction))

    def binary_crossentropy_logits(
        self: Self, Y: Self, reduction: str = "mean", pos_weight: Self | None = None
    ) -> Self:
        """The binary cross-entropy of `sigmoid(self)` and the targets `Y`. `pos_weight` scales the positive term."""
        positive = self._checked_target(Y) * (1 if pos_weight is None else pos_weight)
        return (positive * (-self).softplus() + (1 - Y) * self.softplus())._reduce_loss(reduction)

    def _label_loss(
        self: Self,
        labels: Self,
        axis: int,
        weight: Self | None,
        ignore_index: int | None,
        smoothing: float,
        reduction: str,
    ) -> Self:
        """The loss of these log-probabilities, which have their classes along `axis`."""
        rows = self.movedim(axis, -1)
        if not labels.dtype.is_integer or labels.shape != rows.shape[:-1]:
            raise ValueError(f"scores of shape {self.shape} need integer labels of {rows.shape[:-1]}, not {labels!r}")
        counts = labels.ones_like(dtype=self.dtype) if weight is None else weight[labels]
        rows = rows if weight is None else rows * weight
        losses = -rows.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
        if smoothing:
            losses = (1 - smoothing) * losses - smoothing * rows.mean(-1)
        # A label that names no class must not pass for a perfect prediction.
        losses = ((labels >= 0) & (labels < rows.shape[-1])).where(losses, math.nan)
        if ignore_index is not None:
            losses, counts = (x.masked_fill(labels.eq(ignore_index), 0) for x in (losses, counts))
        return losses._reduce_loss(reduction, counts.sum())

    def nll_loss(
        self: Self, Y: Self, weight: Self | None = None, ignore_index: int | None = None, reduction: str = "mean"
    ) -> Self:
        """Minus the log-probability of each label in `Y`. The classes are along axis 1, and `weight` weighs them."""
        return self._label_loss(Y, min(self.ndim - 1, 1), weight, ignore_index, 0.0, reduction)

    def cross_entropy(
        self: Self,
        Y: Self,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        weight: Self | None = None,
        ignore_index: int = -100,
    ) -> Self:
        """The cross-entropy of these logits, whose classes are along axis 1.

        `Y` holds integer labels, or probabilities of this tensor's shape. `weight` has a factor for each class.
        """
        axis = min(self.ndim - 1, 1)
        logs = self.log_softmax(axis)
        if Y.shape != self.shape:
            return logs._label_loss(Y, axis, weight, ignore_index, label_smoothing, reduction)
        terms = logs * (Y * (1 - label_smoothing) + label_smoothing / int(self.shape[axis]))
        return (
            -(terms if weight is None else terms.movedim(axis, -1) * weight).sum(axis if weight is None else -1)
        )._reduce_loss(reduction)

    def sparse_categorical_crossentropy(
        self: Self, Y: Self, ignore_index: int = -1, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> Self:
        """The cross-entropy of these logits, whose classes are along the last axis, and the integer labels `Y`."""
        return self.log_softmax(-1)._label_loss(Y, -1, None, ignore_index, label_smoothing, reduction)
