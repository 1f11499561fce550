"""The table of operators. A function's signature says how a node is to be passed to it.

Its positional parameters are the node's inputs, and those after `*` its attributes, by name. What was an attribute in
one opset and is an input in another is one parameter. Annotations say where an input has to be: a `Tensor` on the
node's device, and an `Array`, `Ints` or a number on the client. `Data` stays an array if it is a small one,
and is a tensor otherwise. A `Literal` lists an attribute's supported values.
"""

from __future__ import annotations

import enum
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import onnx

from tgd.client.tensor import Tensor
from tgd.onnx.values import Array, Home, Unsupported, Value, element_type, is_small, on_client, on_device
from tgd.runtime.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])
Ints: TypeAlias = list[int]
Data: TypeAlias = Tensor | Array

OLDEST, NEWEST = 11, min(29, onnx.defs.onnx_opset_version())


class Call(NamedTuple):
    """What a function gets if it has a parameter `call`."""

    opset: int
    outputs: int
    home: Home

    def tensor(self, value: Value) -> Tensor:
        return on_device(value, self.home)


class Body(NamedTuple):
    """What a function gets for an attribute that is a graph."""

    run: Callable[..., list[Value]]  # from its inputs to its outputs
    declared: Sequence[onnx.ValueInfoProto]  # its outputs


class Limit(NamedTuple):
    """A form of an operator that is refused, and the test for it, of a node's attributes and its outputs' names."""

    form: str
    applies: Callable[[Mapping[str, Any], Sequence[str]], object]


ONE_OUTPUT = Limit("more than one output", lambda _, outputs: any(outputs[1:]))


class Where(enum.Enum):
    DEVICE = enum.auto()
    FUNCTION = enum.auto()  # on the device, as the operators that the standard defines it by
    CLIENT = enum.auto()


@dataclass(frozen=True)
class Operator:
    where: Where
    function: Callable[..., Any] | None = None
    limit: Limit | None = None

    @cached_property
    def parameters(self) -> dict[str, tuple[inspect.Parameter, Any]]:
        """Each with its annotation, less any `| None`."""
        if self.function is None:
            return {}
        hints = typing.get_type_hints(self.function)
        found = inspect.signature(self.function).parameters
        return {name: (parameter, _required(hints.get(name, Tensor))) for name, parameter in found.items()}

    def read_on_client(self, inputs: Sequence[str]) -> Sequence[str]:
        """Those of a node's inputs that may be floats, and whose values leave the device."""
        if self.where is Where.CLIENT:
            return inputs
        return [name for name, (_, kind) in zip(inputs, self.parameters.values()) if kind == Array]

    def takes(self, attribute: str) -> bool:
        return (
            self.function is None or attribute in self.parameters or bool(inspect.getfullargspec(self.function).varkw)
        )

    def accept(self, attributes: dict[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        """A node's attributes as the function takes them. It raises Unsupported if the function cannot serve."""
        if self.limit and self.limit.applies(attributes, outputs):
            raise Unsupported(f"with {self.limit.form}")
        accepted = {}
        for name, value in attributes.items():
            kind = self.parameters[name][1] if name in self.parameters else Any
            if not self.takes(name) or (typing.get_origin(kind) is Literal and value not in typing.get_args(kind)):
                raise Unsupported(f"with {name}={value}")
            try:
                accepted[name] = (element_type(value) if value else None) if kind is DType else value
            except Unsupported as lack:
                raise Unsupported(f"to {lack}") from None
        return accepted

    def apply(self, call: Call, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Sequence[Value]:
        assert self.function
        named, rest = dict(attributes, **({"call": call} if "call" in self.parameters else {})), []
        for at, (parameter, kind) in enumerate(self.parameters.values()):
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = [_convert(value, kind, call) for value in inputs[at:]]
                rest[:0] = [named.pop(name, None) for name in list(self.parameters)[:at]]
            elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and at < len(inputs) and inputs[at] is not None:
                named[parameter.name] = _convert(inputs[at], kind, call)
        results = self.function(*rest, **named)
        return results if isinstance(results, tuple) else (results,)


OPERATORS: dict[str, Operator] = {}


def operator(name: str, limit: Limit | None = None) -> Callable[[F], F]:
    """Registers a function. It returns one value, or a tuple of them. A parameter with no annotation is a Tensor."""

    def register(function: F) -> F:
        OPERATORS[name] = Operator(Where.DEVICE, function, limit)
        return function

    return register


def find_operator(name: str, opset: int) -> tuple[Operator, onnx.defs.OpSchema]:
    """An older opset serves if the operator has not changed between that and the oldest that is supported."""
    if name not in OPERATORS:
        raise Unsupported("")
    if not onnx.defs.has(name, opset):
        raise Unsupported(f"at opset {opset}")
    schema = onnx.defs.get_schema(name, opset)
    if opset < OLDEST and onnx.defs.get_schema(name, OLDEST).since_version != schema.since_version:
        raise Unsupported(f"at opset {opset}")
    return OPERATORS[name], schema


def _required(kind: Any) -> Any:
    if typing.get_origin(kind) in (UnionType, typing.Union) and NoneType in typing.get_args(kind):
        return typing.get_args(kind)[0]
    return kind


def _convert(value: Value, kind: Any, call: Call) -> Any:
    if kind is Tensor or (kind == Data and not is_small(value)):
        return call.tensor(value)
    if kind == Ints:
        return [int(number) for number in on_client(value).flat]
    if kind in (int, float, bool):
        return on_client(value).item()
    return on_client(value) if kind == Array else value
