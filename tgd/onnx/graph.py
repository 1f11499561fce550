"""A model's graph as plain data, checked, with all that tgd lacks for it found in one pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tgd.onnx.files import Source
from tgd.onnx.operators import NEWEST, OLDEST, OPERATORS, Operator, find_operator
from tgd.onnx.values import SMALL, Array, Unsupported, Weight
from tgd.runtime import dtypes
from tgd.runtime.errors import FormatError

_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    operator: Operator
    opset: int
    attributes: dict[str, Any]
    reads: set[str]  # its inputs, and what its subgraphs take from around them
    frees: list[str] = field(default_factory=list)  # the values that nothing needs after it
    prepared: dict[object, Any] = field(default_factory=dict)  # what the interpreter keeps for its next call

    def __str__(self) -> str:
        return _label(self.proto)


@dataclass(eq=False)
class Graph:
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array | Weight]
    nodes: list[Node]
    outer: set[str]  # what it takes from the graphs around it
    declared: Sequence[onnx.ValueInfoProto] = ()  # its outputs


class Reader:
    """Reads graphs of one opset. Whatever is unsupported is noted in `missing`, and left out."""

    def __init__(self, source: Source, opset: int, arguments: Mapping[str, onnx.AttributeProto] | None = None) -> None:
        self.missing: dict[str, None] = {}
        self._source = source
        self._opset = opset
        self._arguments = arguments or {}  # for a function's body, the attributes of its call

    @contextmanager
    def noting(self, subject: str = "") -> Iterator[None]:
        try:
            yield
        except Unsupported as lack:
            self.missing[f"{subject} {lack}".strip()] = None

    def graph(self, proto: onnx.GraphProto, scope: Iterable[str] = ()) -> Graph:
        constants = {}
        for tensor in proto.initializer:
            with self.noting():
                constants[tensor.name] = self._source.read_tensor(tensor)
        if proto.sparse_initializer:
            self.missing["sparse tensors"] = None
        stored = [tensor.name for tensor in (*proto.initializer, *(part.values for part in proto.sparse_initializer))]
        inputs, outputs = ([info.name for info in infos] for infos in (proto.input, proto.output))
        if garbled := [name for name in (*inputs, *outputs) if not isinstance(name, str)]:
            raise self._source.damaged(f"the name {garbled[0]!r} is not UTF-8")
        graph = Graph(inputs, outputs, constants, [], set(), proto.output)
        return self._body(proto.node, graph, {*inputs, *stored}, set(scope))

    def function(self, proto: onnx.FunctionProto) -> Graph:
        return self._body(proto.node, Graph([*proto.input], [*proto.output], {}, [], set()), {*proto.input}, set())

    def _body(self, protos: Sequence[onnx.NodeProto], graph: Graph, own: set[str], scope: set[str]) -> Graph:
        visible = own | scope | {""}
        for proto in protos:
            if lost := [name for name in proto.input if name not in visible]:
                raise self._source.damaged(f"{_label(proto)} reads {lost[0]!r}, which nothing before it gives")
            if twice := [name for name in proto.output if name and name in visible]:
                raise self._source.damaged(f"{_label(proto)} gives {twice[0]!r}, which has a value already")
            is_standard = proto.domain in ("", "ai.onnx")
            with self.noting(proto.op_type if is_standard else f"{proto.domain}.{proto.op_type}"):
                # A subgraph is read even if its own operator is unknown, for what else is missing.
                attributes = {attribute.name: self._value(attribute, visible) for attribute in self._attributes(proto)}
                if not is_standard:
                    raise Unsupported("")
                if proto.op_type == "Constant" and len(attributes) == len(proto.output) == 1:
                    graph.constants[proto.output[0]] = _constant(*attributes.popitem())
                else:
                    graph.nodes.append(self._node(proto, attributes))
            own.update(proto.output)
            visible.update(proto.output)
        if lost := [name for name in graph.outputs if not name or name not in visible]:
            raise self._source.damaged(f"nothing gives its output {lost[0]!r}")
        graph.nodes, needed = _needed(_with_log_sum_exp(graph.nodes), graph.outputs)
        graph.constants = {name: value for name, value in graph.constants.items() if name in needed}
        graph.outer = needed - own
        return graph

    def _node(self, proto: onnx.NodeProto, attributes: dict[str, Any]) -> Node:
        operator, schema = find_operator(proto.op_type, self._opset)
        names = [name for name, attribute in schema.attributes.items() if attribute.required]
        if lacking := [name for name in names if name not in attributes]:
            raise self._source.damaged(f"{_label(proto)} lacks the attribute {lacking[0]}")
        if strange := [a.name for a in self._attributes(proto) if not _is_declared(a, schema)]:
            raise self._source.damaged(
                f"{_label(proto)} has an attribute {strange[0]} that is not of opset {self._opset}"
            )
        taken, given = len(proto.input), len(proto.output)
        if not (schema.min_input <= taken <= schema.max_input and schema.min_output <= given <= schema.max_output):
            raise self._source.damaged(f"{_label(proto)} cannot have {taken} inputs and {given} outputs")
        reads = set(proto.input).union(*(value.outer for value in attributes.values() if isinstance(value, Graph)))
        if any(attribute.ref_attr_name for attribute in proto.attribute):
            bound = onnx.helper.make_node(proto.op_type, proto.input, proto.output, proto.name)
            bound.attribute.extend(self._attributes(proto))
            proto = bound
        return Node(proto, operator, self._opset, operator.accept(attributes, proto.output), reads - {""})

    def _attributes(self, proto: onnx.NodeProto) -> Iterator[onnx.AttributeProto]:
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                yield attribute
            elif attribute.ref_attr_name in self._arguments:
                (bound := onnx.AttributeProto()).CopyFrom(self._arguments[attribute.ref_attr_name])
                bound.name = attribute.name
                yield bound

    def _value(self, attribute: onnx.AttributeProto, scope: set[str]) -> Any:
        if attribute.type == attribute.GRAPH:
            return self.graph(attribute.g, scope)
        if attribute.type == attribute.TENSOR:
            with self.noting():
                return self._source.read_tensor(attribute.t)
            return np.zeros(())  # the model is refused
        if attribute.type == attribute.STRING:
            return attribute.s.decode(errors="replace")
        if attribute.type == attribute.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        return onnx.helper.get_attribute_value(attribute)


def read_opset(model: onnx.ModelProto, source: Source) -> int:
    """The version of the standard operators. A model that has none of those need not name one."""
    if not model.HasField("graph") or not model.opset_import or not model.graph.output:
        raise source.damaged("it has no graph, no opset or no outputs")
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OLDEST)
    if not 0 < opset <= NEWEST:
        raise FormatError(f"{source.name} is of opset {opset}, and tgd runs opsets {OLDEST} to {NEWEST}")
    return int(opset)


def _is_declared(attribute: onnx.AttributeProto, schema: onnx.defs.OpSchema) -> bool:
    declared: Any = schema.attributes.get(attribute.name)
    return declared is not None and declared.type.value == attribute.type


def _constant(name: str, value: Any) -> Array | Weight:
    if isinstance(value, np.ndarray | Weight):
        return value
    if name not in _PLAIN_CONSTANTS:
        raise Unsupported(f"with {name}")
    array = np.array(value, _PLAIN_CONSTANTS[name])
    return array if array.size <= SMALL else Weight(array.shape, dtypes.as_dtype(array.dtype), array.copy)


def _with_log_sum_exp(nodes: list[Node]) -> list[Node]:
    """Log(ReduceSum(Exp(x))), as a log-softmax is often spelled, becomes one node, which keeps its small terms."""
    makers = {(node.proto.op_type, name): node for node in nodes for name in node.proto.output}

    def fused(node: Node) -> Node:
        total = makers.get(("ReduceSum", node.proto.input[0])) if node.proto.op_type == "Log" else None
        if not total or not (powers := makers.get(("Exp", total.proto.input[0]))):
            return node
        inputs = [*powers.proto.input, *total.proto.input[1:]]
        proto = onnx.helper.make_node("ReduceLogSumExp", inputs, node.proto.output, node.proto.name)
        return Node(proto, OPERATORS[proto.op_type], node.opset, total.attributes, set(inputs) - {""})

    return list(map(fused, nodes))


def _needed(nodes: list[Node], outputs: list[str]) -> tuple[list[Node], set[str]]:
    """The nodes that the outputs depend on, each told what to free, and all the values that are read."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.proto.output):
            node.frees = [name for name in (*node.reads, *node.proto.output) if name and name not in needed]
            needed |= node.reads
            kept.append(node)
    return kept[::-1], needed


def _label(proto: onnx.NodeProto) -> str:
    return f"{proto.op_type} {proto.name or next(iter(proto.output), '')!r}"
