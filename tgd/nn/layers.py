"""Layers with weights. Those have PyTorch's shapes and names, so its state dicts load as they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from tgd.client.tensor import Tensor
from tgd.client.tensor.arguments import Sizes, per_axis


def _weights(shape: Sequence[int], outputs: int, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    bound = 1 / math.sqrt(max(math.prod(shape[1:]), 1))
    weight = Tensor.uniform(tuple(shape), low=-bound, high=bound)
    return weight, Tensor.uniform(outputs, low=-bound, high=bound) if has_bias else None


class Linear:
    """`x @ weight.T + bias`, over the last axis of `x`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight, self.bias = _weights((out_features, in_features), out_features, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.T, self.bias)


class Conv2d:
    """A convolution of (batch, channels, height, width), as PyTorch's layer of this name is.

    `padding` may also be "same" or "valid". A tuple for `kernel_size` sets the number of axes.
    """

    rank: ClassVar[int] = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{in_channels} inputs and {out_channels} outputs do not make {groups} groups")
        kernel = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,) * self.rank
        if padding == "same" and set(per_axis(stride, len(kernel))) == {1}:
            reaches = [d * (k - 1) for k, d in zip(kernel, per_axis(dilation, len(kernel)))]
            padding = [side for reach in reversed(reaches) for side in (reach // 2, reach - reach // 2)]
        elif isinstance(padding, str):
            if padding != "valid":
                raise ValueError(f'padding is numbers, "valid", or "same" with a stride of 1, not {padding!r}')
            padding = 0
        self.kernel_size, self.stride, self.padding, self.dilation, self.groups = (
            kernel,
            stride,
            padding,
            dilation,
            groups,
        )
        self.weight, self.bias = _weights((*self._channels(in_channels, out_channels), *kernel), out_channels, bias)

    def _channels(self, inputs: int, outputs: int) -> tuple[int, int]:
        return outputs, inputs // self.groups

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding)


class Conv1d(Conv2d):
    """`Conv2d` with one spatial axis: (batch, channels, length)."""

    rank = 1


class Conv3d(Conv2d):
    """`Conv2d` with three spatial axes: (batch, channels, depth, height, width)."""

    rank = 3


class ConvTranspose2d(Conv2d):
    """A transposed convolution of (batch, channels, height, width), as PyTorch's layer of this name is."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = output_padding

    def _channels(self, inputs: int, outputs: int) -> tuple[int, int]:
        return inputs, outputs // self.groups

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv_transpose2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding, self.output_padding
        )


class ConvTranspose1d(ConvTranspose2d):
    """`ConvTranspose2d` with one spatial axis: (batch, channels, length)."""

    rank = 1


class Embedding:
    """A table of `vocab_size` vectors of `embed_size`. Called with integers, it gives their vectors."""

    def __init__(self, vocab_size: int, embed_size: int) -> None:
        self.weight = Tensor.glorot_uniform(vocab_size, embed_size)

    def __call__(self, idx: Tensor) -> Tensor:
        if not idx.dtype.is_integer:
            raise TypeError(f"an embedding is looked up by integers, not by {idx.dtype}")
        return self.weight[idx]


class Dropout:
    """Under `Tensor.train()`, zeroes each element with probability `p`, and scales the rest to keep the mean."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def __call__(self, x: Tensor) -> Tensor:
        return x.dropout(self.p)
