"""RNN, GRU and LSTM with their usual activations, unrolled over the sequence."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from tgd.client.tensor import Tensor
from tgd.onnx.operators.registry import Limit, operator

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
# From a direction's number, the input's share of the gates and the state, to the next state. The output is its first.
Cell: TypeAlias = Callable[..., tuple[Tensor, ...]]


def _unrolled(
    cell: Cell,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> tuple[Tensor, ...]:
    x = x.transpose(0, 1) if layout else x
    zeros = x.zeros(w.shape[0], x.shape[1], r.shape[2], dtype=x.dtype, device=x.device)
    starts = [zeros if start is None else start.transpose(0, 1) if layout else start for start in initial]
    outputs, finals = [], []
    for way in range(len(w)):
        state, steps = tuple(start[way] for start in starts), {}
        gates = x.linear(w[way].T, bias[way].chunk(2)[0]).contiguous()
        for time in range(len(x))[:: -1 if way or direction == "reverse" else 1]:
            following = cell(way, gates[time], *state)
            steps[time] = following[0]
            if lengths is not None:
                is_running = lengths.unsqueeze(1) > time
                steps[time] = is_running.where(following[0], 0)
                following = tuple(is_running.where(new, old) for new, old in zip(following, state))
            state = tuple(part.contiguous() for part in following)
        outputs.append(Tensor.stack(*(steps[time] for time in range(len(x)))) if steps else state[0][None][:0])
        finals.append(state)
    sequence, last = Tensor.stack(*outputs, dim=1), [Tensor.stack(*parts, dim=layout) for parts in zip(*finals)]
    return sequence.permute(2, 0, 1, 3) if layout else sequence, *last


def _biases(bias: Tensor | None, w: Tensor) -> Tensor:
    """Those of the input's gates and then the state's, for each direction."""
    return w.zeros(w.shape[0], 2 * w.shape[1], dtype=w.dtype, device=w.device) if bias is None else bias


def _activated_by(*usual: str) -> Limit:
    return Limit(
        f"activations other than {', '.join(usual)}",
        lambda given, _: any(map(str.__ne__, given.get("activations", ()), itertools.cycle(usual))),
    )


@operator("RNN", _activated_by("Tanh"))
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    biases = _biases(bias, w)

    def cell(way: int, gates: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        return ((gates + h.linear(r[way].T, biases[way].chunk(2)[1])).tanh(),)

    return _unrolled(cell, x, w, r, biases, lengths, [initial_h], direction, layout)


@operator("GRU", _activated_by("Sigmoid", "Tanh"))
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    biases = _biases(bias, w)

    def cell(way: int, gates: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        def recurrent(state: Tensor, gate: int) -> Tensor:
            return state.linear(r[way].chunk(3)[gate].T, biases[way].chunk(6)[3 + gate])

        update, reset, candidate = gates.chunk(3, -1)
        update, reset = (update + recurrent(h, 0)).sigmoid(), (reset + recurrent(h, 1)).sigmoid()
        candidate = candidate + (reset * recurrent(h, 2) if linear_before_reset else recurrent(reset * h, 2))
        return ((1 - update) * candidate.tanh() + update * h,)

    return _unrolled(cell, x, w, r, biases, lengths, [initial_h], direction, layout)


@operator("LSTM", _activated_by("Sigmoid", "Tanh", "Tanh"))
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    biases = _biases(bias, w)

    def cell(way: int, gates: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        def opened(gate: int, memory: Tensor) -> Tensor:
            return (
                parts[gate] if peepholes is None else parts[gate] + peepholes[way].chunk(3)[gate] * memory
            ).sigmoid()

        parts = (gates + h.linear(r[way].T, biases[way].chunk(2)[1])).chunk(4, -1)  # input, output, forget, candidate
        c = opened(2, c) * c + opened(0, c) * parts[3].tanh()
        return opened(1, c) * c.tanh(), c

    return _unrolled(cell, x, w, r, biases, lengths, [initial_h, initial_c], direction, layout)
