"""Activation functions. Where one has a kink, the gradient at it is PyTorch's."""

from __future__ import annotations

import math

from tgd.client.tensor.mixin import Self


class Activations:
    __slots__ = ()

    def relu(self: Self) -> Self:
        """`max(x, 0)`."""
        return (self <= 0).where(0, self)

    def relu6(self: Self) -> Self:
        """`min(max(x, 0), 6)`."""
        return self.hardtanh(0, 6)

    def leaky_relu(self: Self, neg_slope: float = 0.01) -> Self:
        """`x` where it is positive, and `neg_slope * x` elsewhere."""
        return (self > 0).where(self, self * neg_slope)

    def hardtanh(self: Self, min_val: float = -1, max_val: float = 1) -> Self:
        """Each element, limited to the range from `min_val` to `max_val`."""
        if self.dtype.is_integer:  # a bound need not fit the type, and there is no gradient at it to choose
            return self.clamp(min_val, max_val)
        return (self <= min_val).where(min_val, (self >= max_val).where(max_val, self))

    def hardsigmoid(self: Self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        """`alpha * x + beta`, limited to the range from 0 to 1."""
        return self._upcasting(lambda x: (x * alpha + beta).hardtanh(0, 1))

    def hardswish(self: Self) -> Self:
        """`x * relu6(x + 3) / 6`."""
        return self._upcasting(lambda x: x * (x + 3).relu6() / 6)

    def elu(self: Self, alpha: float = 1.0) -> Self:
        """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
        return self._upcasting(lambda x: (x > 0).where(x, x.clamp(max_=0).expm1() * alpha))

    def celu(self: Self, alpha: float = 1.0) -> Self:
        """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
        return self._upcasting(lambda x: (x > 0).where(x, (x.clamp(max_=0) / alpha).expm1() * alpha))

    def selu(self: Self, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Self:
        """`gamma * elu(x, alpha)`."""
        return self._upcasting(lambda x: x.elu(alpha) * gamma)

    def silu(self: Self) -> Self:
        """`x * sigmoid(x)`. `swish` is another name for it."""
        return self._upcasting(lambda x: x * x.sigmoid())

    swish = silu

    def gelu(self: Self, approximate: str = "tanh") -> Self:
        """The Gaussian error linear unit. Unlike in PyTorch, it is the tanh form unless `approximate` is "none"."""
        if approximate == "none":
            return self._upcasting(lambda x: 0.5 * x * (1 + (x * math.sqrt(0.5)).erf()))
        if approximate != "tanh":
            raise ValueError(f'approximate is "tanh" or "none", not {approximate!r}')
        # (1 + tanh(y)) / 2 is sigmoid(2y), which is the cheaper of the two.
        return self._upcasting(lambda x: x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid())

    def quick_gelu(self: Self) -> Self:
        """`x * sigmoid(1.702 * x)`, a cheaper approximation of `gelu`."""
        return self._upcasting(lambda x: x * (x * 1.702).sigmoid())

    def softplus(self: Self, beta: float = 1.0) -> Self:
        """`log(1 + exp(beta * x)) / beta`."""
        return self._upcasting(lambda x: (x * beta).logaddexp(0) / beta)

    def logsigmoid(self: Self) -> Self:
        """`log(sigmoid(x))`, which stays finite for very negative `x`."""
        return -(-self._as_float()).softplus()

    def mish(self: Self) -> Self:
        """`x * tanh(softplus(x))`."""
        return self._upcasting(lambda x: x * x.softplus().tanh())

    def softsign(self: Self) -> Self:
        """`x / (1 + abs(x))`."""
        return self._upcasting(lambda x: x / (1 + x.abs()))
