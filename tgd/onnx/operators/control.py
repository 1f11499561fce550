"""Branches, loops and sequences. The client takes the branch and unrolls the loop, so a graph holds neither."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tgd.client.tensor import Tensor
from tgd.onnx.operators.registry import Body, Call, Ints, operator
from tgd.onnx.operators.shapes import axis_of, take
from tgd.onnx.ports import read_port
from tgd.onnx.values import SMALL, Array, Unsupported, Value, dtype_of, is_small, on_client, shape_of
from tgd.runtime.dtypes import DType

_MAX_TURNS = 10_000


def _stacked(parts: Sequence[Value], axis: int, call: Call) -> Value:
    if not parts:
        raise ValueError("an empty sequence has no shape")
    if all(map(is_small, parts)) and len(parts) * parts[0].size <= SMALL:
        return np.stack(parts, axis)
    return Tensor.stack(*map(call.tensor, parts), dim=axis)


def _of_no_turns(body: Body, inputs: Sequence[Value], count: int) -> list[tuple[tuple[int, ...], DType]]:
    """The shape and type that a turn would give to each of the body's last outputs.

    Unless the body declares them, it is tried, on lazy tensors that are then dropped. If it cannot run on these
    inputs, the sizes that it leaves open are 0.
    """
    declared = body.declared[len(body.declared) - count :]
    ports = [read_port(info) for info in declared if info.type.tensor_type.elem_type]
    stated = [(tuple(n if isinstance(n, int) else 0 for n in port.shape or ()), port.dtype) for port in ports]
    if len(ports) == count and all(port.shape == shape for port, (shape, _) in zip(ports, stated)):
        return stated
    try:
        return [(shape_of(result), dtype_of(result)) for result in body.run(*inputs)[-count:]]
    except ValueError as error:
        if len(ports) < count:
            raise Unsupported("with no turns, as its body does not declare the types of its outputs") from error
        return stated


def _empty(shape: tuple[int, ...], dtype: DType, axis: int) -> Array:
    at = axis_of(axis, len(shape) + 1)
    return np.empty((*shape[:at], 0, *shape[at:]), dtype.dtype)


@operator("If")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple(then_branch.run() if condition else else_branch.run())


@operator("Loop")
def loop(limit: int | None, condition: Value, *state: Value, call: Call, body: Body) -> tuple[Value, ...]:
    is_conditional, condition = condition is not None, np.array(True) if condition is None else condition
    turns: list[list[Value]] = []
    while (limit is None or len(turns) < limit) and (not is_conditional or on_client(condition)):
        if len(turns) == _MAX_TURNS:
            raise Unsupported(f"for more than {_MAX_TURNS} turns")
        condition, *results = body.run(np.array(len(turns), np.int64), condition, *state)
        turns.append(results[len(state) :])
        state = tuple(results[: len(state)])
    if not turns:
        first = call.tensor(np.array(0, np.int64))  # an index in a tensor may be out of range, as for an empty input
        kinds = _of_no_turns(body, (first, np.array(True), *state), call.outputs - len(state))
        return *state, *(_empty(*kind, 0) for kind in kinds)
    return *state, *(_stacked([turn[at] for turn in turns], 0, call) for at in range(call.outputs - len(state)))


@operator("Scan")
def scan(
    *inputs: Tensor,
    call: Call,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Value, ...]:
    def each(values: Ints | None) -> Any:
        return values or itertools.repeat(0)

    state: Sequence[Value] = inputs[:-num_scan_inputs]
    scanned = zip(inputs[-num_scan_inputs:], each(scan_input_axes), each(scan_input_directions))
    sequences = [(x.flip(axis) if back else x).movedim(axis, 0) for x, axis, back in scanned]
    if not any(map(len, sequences)):
        blanks = [x.zeros(x.shape[1:], dtype=x.dtype, device=x.device) for x in sequences]
        kinds = _of_no_turns(body, (*state, *blanks), call.outputs - len(state))
        return *state, *(_empty(*kind, axis) for kind, axis in zip(kinds, each(scan_output_axes)))
    turns = []
    for slices in zip(*sequences, strict=True):
        results = body.run(*state, *slices)
        turns.append(results[len(state) :])
        state = results[: len(state)]
    outputs = zip(range(call.outputs - len(state)), each(scan_output_axes), each(scan_output_directions))
    return *state, *(_stacked([t[at] for t in turns[:: -1 if back else 1]], axis, call) for at, axis, back in outputs)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*parts: Value) -> list[Value]:
    return list(parts)


@operator("SequenceLength")
def sequence_length(parts: list[Value]) -> Array:
    return np.array(len(parts), np.int64)


@operator("SequenceAt")
def sequence_at(parts: list[Value], position: int) -> Value:
    return parts[position]


@operator("SequenceInsert")
def sequence_insert(parts: list[Value], part: Value, position: int | None = None) -> list[Value]:
    at = len(parts) if position is None else position
    return [*parts[:at], part, *parts[at:]]


@operator("SequenceErase")
def sequence_erase(parts: list[Value], position: int = -1) -> list[Value]:
    rest = list(parts)
    del rest[position]
    return rest


@operator("SplitToSequence")
def split_to_sequence(x: Tensor, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    if split is None and not keepdims:
        return [take(x, axis, at) for at in range(int(x.shape[axis]))]
    return list(x.split(1 if split is None else split.tolist(), axis))


@operator("ConcatFromSequence")
def concat_from_sequence(parts: list[Value], *, call: Call, axis: int, new_axis: int = 0) -> Value:
    return _stacked(parts, axis, call) if new_axis else Tensor.cat(*map(call.tensor, parts), dim=axis)
