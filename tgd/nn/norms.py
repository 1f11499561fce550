"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

from tgd.client.tensor import Tensor
from tgd.runtime import dtypes


def _affine(shape: Sequence[int], is_wanted: bool) -> tuple[Tensor | None, Tensor | None]:
    return (Tensor.ones(tuple(shape)), Tensor.zeros(tuple(shape))) if is_wanted else (None, None)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """`trailing` is the number of x's axes after those that the weights are for."""
    x = x if weight is None else x * weight.reshape(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing)


def _check_channels(x: Tensor, channels: int) -> None:
    if x.ndim < 2 or x.shape[1] != channels:
        raise ValueError(f"expected the shape (batch, {channels}, ...), not {x.shape}")


class BatchNorm:
    """Gives each channel of (batch, channels, ...) mean 0 and variance 1, then applies a weight and a bias.

    Under `Tensor.train()` it takes the mean and the variance from the batch, and keeps running averages of them.
    Otherwise it uses those averages. `sz` is the number of channels. `BatchNorm2d` and `BatchNorm3d` are this class.
    """

    def __init__(
        self, sz: int, eps: float = 1e-5, affine: bool = True, track_running_stats: bool = True, momentum: float = 0.1
    ) -> None:
        self.channels, self.eps, self.track_running_stats, self.momentum = sz, eps, track_running_stats, momentum
        self.weight, self.bias = _affine([sz], affine)
        if track_running_stats:
            self.running_mean = Tensor.zeros(sz, requires_grad=False)
            self.running_var = Tensor.ones(sz, requires_grad=False)
            self.num_batches_tracked = Tensor.zeros(dtype=dtypes.int64, requires_grad=False)

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(x, self.channels)
        is_measured = Tensor.training or not self.track_running_stats
        mean, variance = self._measure(x) if is_measured else (self.running_mean, self.running_var)
        column = (self.channels, *[1] * (x.ndim - 2))
        standardised = (x - mean.reshape(column)) * (variance + self.eps).rsqrt().reshape(column)
        return _scaled(standardised, self.weight, self.bias, x.ndim - 2)

    def _measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each channel in this batch. The running averages move toward them."""
        if (count := x.numel() // self.channels) == 1:
            raise ValueError(f"batch statistics need more than one value for each channel, and the shape is {x.shape}")
        values, axes = x.cast(dtypes.promote(x.dtype, dtypes.float32)), (0, *range(2, x.ndim))
        mean, variance = values.mean(axes).contiguous(), values.var(axes, correction=0).contiguous()
        if self.track_running_stats:
            unbiased = variance.detach() * count / (count - 1)  # an estimate for all the data, not for this batch
            for average, measured in ((self.running_mean, mean.detach()), (self.running_var, unbiased)):
                average += self.momentum * (measured - average)
            self.num_batches_tracked += 1
        return mean, variance


BatchNorm2d = BatchNorm3d = BatchNorm


class LayerNorm:
    """Gives the last axes, of `normalized_shape`, mean 0 and variance 1, then applies a weight and a bias."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape = (
            tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        )
        self.eps = eps
        self.weight, self.bias = _affine(self.normalized_shape, elementwise_affine)

    def __call__(self, x: Tensor) -> Tensor:
        rank = len(self.normalized_shape)
        if x.shape[-rank:] != self.normalized_shape:
            raise ValueError(f"expected a shape that ends in {self.normalized_shape}, not {x.shape}")
        return _scaled(x.layernorm(range(-rank, 0), self.eps), self.weight, self.bias)


class RMSNorm:
    """Divides the last axis, of size `dim`, by the root of its mean square, and then applies a weight."""

    def __init__(self, dim: int, eps: float = 1e-6, elementwise_affine: bool = True) -> None:
        self.eps = eps
        self.weight, _ = _affine([dim], elementwise_affine)

    def __call__(self, x: Tensor) -> Tensor:
        return _scaled(x.rmsnorm(eps=self.eps), self.weight, None)


class GroupNorm:
    """Normalises each group of channels in each sample of (batch, channels, ...), then applies a weight and a bias."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not make {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _affine([num_channels], affine)

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(x, self.num_channels)
        groups = x.unflatten(1, (self.num_groups, self.num_channels // self.num_groups)).flatten(2)
        return _scaled(groups.layernorm(eps=self.eps).reshape(x.shape), self.weight, self.bias, x.ndim - 2)


class InstanceNorm(GroupNorm):
    """Normalises each channel of each sample by itself. Unlike PyTorch's, it has a weight and a bias by default."""

    def __init__(self, num_features: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(num_features, num_features, eps, affine)
