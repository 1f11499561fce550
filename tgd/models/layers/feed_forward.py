"""The gated feed-forward network that is the second half of a block."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tgd.client.tensor import Tensor
from tgd.models.layers.linear import Fused, Layer, Linear
from tgd.models.matrices import BLOCK, Rows
from tgd.models.weights import Home, Weights

_TANH_GELU = partial(Tensor.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": Tensor.silu,
    "swish": Tensor.silu,
    "gelu": partial(Tensor.gelu, approximate="none"),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}


class FeedForward(Layer):
    """`down(activation(gate(x)) * up(x))`. A checkpoint may store gate and up as one matrix."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        shape: tuple[int, int],
        home: Home,
        activation: str,
        *,
        has_bias: bool = False,
        is_fused: bool = False,
    ) -> None:
        inner, width = shape
        unit = math.gcd(inner, max(BLOCK, weights.block_of(f"{name}.down_proj.weight")))
        self.activation, self.is_fused = activation, is_fused
        if is_fused:
            self.gate_up = Fused(weights, f"{name}.gate_up_proj", [(inner, unit)] * 2, width, home)
        else:
            self.gate = Linear(weights, f"{name}.gate_proj", shape, home, 0, unit, has_bias)
            self.up = Linear(weights, f"{name}.up_proj", shape, home, 0, unit, has_bias)
        self.down = Linear(weights, f"{name}.down_proj", (width, inner), home, 1, unit, has_bias)

    def feed(self, x: Rows) -> Tensor:
        gate, up = self.gate_up(x) if self.is_fused else (self.gate(x), self.up(x))
        return self.down(ACTIVATIONS[self.activation](gate) * up)
