"""Activation functions. Where one has a kink, the gradient at it is PyTorch's."""

from __future__ import annotations

import math

from tgd.client.tensor.mixin import Self


class Activations:
    __slots__ = ()

    def relu(self: Self) -> Self:
        return (self <= 0).where(0, self)

    def relu6(self: Self) -> Self:
        return self.hardtanh(0, 6)

    def leaky_relu(self: Self, neg_slope: float = 0.01) -> Self:
        return (self > 0).where(self, self * neg_slope)

    def hardtanh(self: Self, min_val: float = -1, max_val: float = 1) -> Self:
        return (self <= min_val).where(min_val, (self >= max_val).where(max_val, self))

    def hardsigmoid(self: Self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        return self._upcasting(lambda x: (x * alpha + beta).hardtanh(0, 1))

    def hardswish(self: Self) -> Self:
        return self._upcasting(lambda x: x * (x + 3).relu6() / 6)

    def elu(self: Self, alpha: float = 1.0) -> Self:
        return self._upcasting(lambda x: (x > 0).where(x, x.clamp(max_=0).expm1() * alpha))

    def celu(self: Self, alpha: float = 1.0) -> Self:
        return self._upcasting(lambda x: (x > 0).where(x, (x.clamp(max_=0) / alpha).expm1() * alpha))

    def selu(self: Self, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Self:
        return self._upcasting(lambda x: x.elu(alpha) * gamma)

    def silu(self: Self) -> Self:
        return self._upcasting(lambda x: x * x.sigmoid())

    swish = silu

    def gelu(self: Self, approximate: str = "tanh") -> Self:
        """With `approximate="none"`, the exact function."""
        if approximate == "none":
            return self._upcasting(lambda x: 0.5 * x * (1 + (x * math.sqrt(0.5)).erf()))
        if approximate != "tanh":
            raise ValueError(f'approximate is "tanh" or "none", not {approximate!r}')
        # (1 + tanh(y)) / 2 is sigmoid(2y), which is the cheaper of the two.
        return self._upcasting(lambda x: x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid())

    def quick_gelu(self: Self) -> Self:
        return self._upcasting(lambda x: x * (x * 1.702).sigmoid())

    def softplus(self: Self, beta: float = 1.0) -> Self:
        return self._upcasting(lambda x: (x * beta).logaddexp(0) / beta)

    def logsigmoid(self: Self) -> Self:
        return -(-self._as_float()).softplus()

    def mish(self: Self) -> Self:
        return self._upcasting(lambda x: x * x.softplus().tanh())

    def softsign(self: Self) -> Self:
        return self._upcasting(lambda x: x / (1 + x.abs()))
