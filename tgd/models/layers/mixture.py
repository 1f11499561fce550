"""A mixture of experts: many feed-forward networks, of which a router chooses a few for each token.

The choice is a tensor, so it stays on the device, and one graph serves every token.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from tgd.client.cluster import Device
from tgd.client.collectives import replicated_sum
from tgd.client.tensor import Tensor
from tgd.compiler.shard.pieces import even_sizes
from tgd.models.layers.feed_forward import ACTIVATIONS, FeedForward
from tgd.models.layers.linear import Layer, Linear, Norm
from tgd.models.matrices import Matrix, Rows
from tgd.models.weights import Home, Weights
from tgd.runtime import dtypes


class Routing(NamedTuple):
    """What a config says of one layer's mixture."""

    experts: int
    active: int  # for each token
    inner: int  # the width of an expert
    is_normalized: bool  # the chosen experts' shares add up to 1, and not those of all
    shared_inner: int | None = None  # the width of one more expert, which every token takes


class Experts(Layer):
    """Those that one device holds, as stacks of (experts, outputs, inputs)."""

    def __init__(self, weights: Weights, name: str, routing: Routing, width: int, device: Device, own: range) -> None:
        count, inner = routing.experts, routing.inner

        def stack(part: str, shape: tuple[int, int], fused: range | None = None) -> Matrix:
            """A checkpoint has a stack for each part, or one for gate and up together, or a matrix for each expert."""
            if fused and f"{name}.gate_up_proj" in weights:
                return weights.stack(f"{name}.gate_up_proj", (count, 2 * inner, width), device, own, fused)
            whole = [each for each in (f"{name}.{part}", f"{name}.{part}.weight") if each in weights]
            stored = whole[0] if whole else [f"{name}.{number}.{part}.weight" for number in range(count)]
            return weights.stack(stored, (count, *shape), device, own)

        self.name, self.own = weights.prefix + name, own
        self.gate = stack("gate_proj", (inner, width), range(inner))
        self.up = stack("up_proj", (inner, width), range(inner, 2 * inner))
        self.down = stack("down_proj", (width, inner))

    def __call__(self, x: Rows, chosen: Tensor, activation: str) -> Tensor:
        """For `x` of (..., 1, width), as (..., chosen, width). Another device's expert reads nothing, and gives 0."""
        chosen = chosen - self.own.start if self.own.start else chosen
        inner = ACTIVATIONS[activation](x.times_chosen(self.gate, chosen)) * x.times_chosen(self.up, chosen)
        return Rows(inner).times_chosen(self.down, chosen)

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        for at, number in enumerate(self.own):
            for part, stack in (("gate", self.gate), ("up", self.up), ("down", self.down)):
                yield f"{self.name}.{number}.{part}_proj.weight", stack[at]


class Mixture(Layer):
    """Over several devices, each has some of the experts whole, and a copy of the router."""

    def __init__(self, weights: Weights, name: str, routing: Routing, width: int, home: Home, activation: str) -> None:
        self.routing, self.activation = routing, activation
        self.activations = routing.active * (3 * routing.inner + width)  # that one token has at a time
        self.router = Linear(weights, f"{name}.gate", (routing.experts, width), home)
        self.router.is_router = True
        devices = home if isinstance(home, tuple) else (home,)
        counts = even_sizes(routing.experts, len(devices))
        self.experts = [
            Experts(weights, f"{name}.experts", routing, width, device, range(end - count, end))
            for device, count, end in zip(devices, counts, accumulate(counts))
            if count
        ]
        if inner := routing.shared_inner:
            self.shared = FeedForward(weights, f"{name}.shared_expert", (inner, width), home, activation)
            self.shared_gate = Linear(weights, f"{name}.shared_expert_gate", (1, width), home)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        rows = norm.rows(x := x.unsqueeze(-2))
        chosen, shares = _route(self.router(rows), self.routing)
        if isinstance(x.device, tuple):
            sums = {device: x.to(device).squeeze(-2).zeros_like() for device in x.device}
            for experts in self.experts:
                device = experts.down.device
                own = Rows(x.to(device), norm.weight.to(device), norm.eps)
                sums[device] = (experts(own, chosen.to(device), self.activation) * shares.to(device)).sum(-2)
            mixed = replicated_sum(list(sums.values()))
        else:
            mixed = (self.experts[0](rows, chosen, self.activation) * shares).sum(-2)
        if self.routing.shared_inner:
            mixed = mixed + (self.shared_gate(rows).sigmoid() * self.shared.feed(rows)).squeeze(-2)
        return mixed


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """From (..., 1, experts), the best experts as (..., active) and their shares as (..., active, 1).

    An expert's rank is the number of those that beat it. That takes two kernels, where a sort would take dozens.
    """
    numbers, scores = Tensor.arange(routing.experts, device=logits.device), logits.detach()
    own = scores.transpose(-1, -2)
    is_better = (scores > own) | ((scores == own) & (numbers < numbers.unsqueeze(1)))
    ranks = is_better.sum(-1, dtype=dtypes.int32).unsqueeze(-2)
    chosen = (ranks == numbers[: routing.active].unsqueeze(1)).where(numbers, 0).sum(-1, dtype=dtypes.int32)
    logits = logits.squeeze(-2)
    best = logits.gather(-1, chosen)
    peak = best[..., :1].detach()
    total = ((best if routing.is_normalized else logits) - peak).exp().sum(-1, keepdim=True)
    return chosen, ((best - peak).exp() / total).unsqueeze(-1)
