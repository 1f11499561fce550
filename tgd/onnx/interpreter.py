"""Runs a graph's nodes in order: shape arithmetic on the client, and the rest as Tensor ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tgd.client.lazy.values import DifferentiableForm, mark
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Lineage
from tgd.onnx.files import Source
from tgd.onnx.graph import Graph, Node, Reader
from tgd.onnx.operators import ARITHMETIC, Body, Call, Where
from tgd.onnx.values import Home, Unsupported, Value, dtype_of, is_small, on_client, on_device, shape_of
from tgd.runtime.errors import FormatError


def evaluate(graph: Graph, given: Mapping[str, Value], home_of: Callable[[Node], Home]) -> list[Value]:
    """`given` has the graph's inputs, and all that it takes from around it."""
    values = {"": None, **graph.constants, **given}
    for node in graph.nodes:
        try:
            with np.errstate(all="ignore"):
                results = _apply(node, values, home_of(node))
        except Unsupported as lack:
            raise FormatError(f"tgd cannot run {node} {lack}") from None
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise ValueError(f"{node}: {error}") from error
        if any(node.proto.output[len(results) :]):
            raise ValueError(f"{node} has {len(node.proto.output)} outputs, and gives {len(results)}")
        if any(_wants_gradient(values[name]) for name in node.operator.read_on_client(node.proto.input)):
            results = [_with_no_gradient(result, node, home_of(node)) for result in results]
        values.update((name, result) for name, result in zip(node.proto.output, results) if name)
        for name in node.frees:
            values.pop(name, None)
    return [values[name] for name in graph.outputs]


def _apply(node: Node, values: Mapping[str, Value], home: Home) -> Sequence[Value]:
    operator, inputs = node.operator, [values[name] for name in node.proto.input]
    is_known = node.proto.op_type in ARITHMETIC and all(value is None or is_small(value) for value in inputs)
    if is_known or operator.where is Where.CLIENT:
        return _on_client(node, inputs)
    if operator.where is Where.FUNCTION:
        body = _expansion(node, inputs)
        return evaluate(body, dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs)), lambda _: home)
    attributes = {
        name: Body(functools.partial(_subgraph, value, values, home), value.declared)
        if isinstance(value, Graph)
        else value
        for name, value in node.attributes.items()
    }
    return operator.apply(Call(node.opset, len(node.proto.output), home), inputs, attributes)


def _wants_gradient(value: Value) -> bool:
    return isinstance(value, Tensor) and value._node.lineage is Lineage.LIVE


def _with_no_gradient(result: Value, node: Node, home: Home) -> Value:
    """A gradient that reaches this result is refused, since it would be lost on the client."""
    label = str(node)

    def refuse() -> NoReturn:
        raise TypeError(f"no gradient passes through {label} of this ONNX model, which reads its input on the client")

    if result is None or isinstance(result, list) or not dtype_of(result).is_float:
        return result
    return Tensor(mark(on_device(result, home)._node, DifferentiableForm(refuse, Lineage.LIVE)))


def _subgraph(graph: Graph, around: Mapping[str, Value], home: Home, *inputs: Value) -> list[Value]:
    if len(inputs) != len(graph.inputs):
        raise ValueError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
    given = {name: around[name] for name in graph.outer} | dict(zip(graph.inputs, inputs))
    return evaluate(graph, given, lambda _: home)


def _on_client(node: Node, inputs: list[Value]) -> list[Value]:
    """By the onnx package's own NumPy code for the operator."""
    arrays = {name: on_client(value) for name, value in zip(node.proto.input, inputs) if value is not None}
    if Where.CLIENT not in node.prepared:
        given, made = ([onnx.ValueInfoProto(name=n) for n in names if n] for names in (arrays, node.proto.output))
        # Given a bare node, it would take the newest opset.
        graph = onnx.helper.make_graph([_as_called(node, inputs)], "node", given, made)
        node.prepared[Where.CLIENT] = ReferenceEvaluator(graph, opsets={"": node.opset})
    try:
        results = iter(node.prepared[Where.CLIENT].run(None, arrays))
    except (RuntimeError, TypeError) as error:  # which it wraps NumPy's errors in
        raise ValueError(str(error.__cause__ or error).splitlines()[0]) from error
    return [np.asarray(next(results)) if name else None for name in node.proto.output]


def _expansion(node: Node, inputs: list[Value]) -> Graph:
    """The body that the standard defines the operator by, which can depend on its inputs' types and shapes."""
    kinds = tuple(None if value is None else (dtype_of(value), shape_of(value)) for value in inputs)
    if kinds not in node.prepared:
        schema = onnx.defs.get_schema(node.proto.op_type, node.opset)
        function = _function(schema, node, inputs)
        # The outputs that the node leaves out are not computed.
        wanted = [name if used else None for name, used in zip(function.output, node.proto.output)]
        function.output[:] = [name or next(filter(None, wanted)) for name in wanted]
        defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
        opset = next(entry.version for entry in function.opset_import if not entry.domain)
        reader = Reader(Source(None), opset, defaults | {a.name: a for a in node.proto.attribute})
        body = reader.function(function)
        if reader.missing:
            raise Unsupported(f"in this form, which needs {', '.join(reader.missing)}")
        node.prepared[kinds] = body
    graph: Graph = node.prepared[kinds]
    return graph


def _function(schema: Any, node: Node, inputs: list[Value]) -> onnx.FunctionProto:
    def newest(versions: list[int]) -> int:
        return max((version for version in versions if version <= node.opset), default=min(versions))

    if schema.has_context_dependent_function:
        version, call = newest(schema.context_dependent_function_opset_versions), _as_called(node, inputs)
        types = [_type_proto(value).SerializeToString() for value in inputs[: len(call.input)]]
        text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    else:
        text = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    if not text:
        raise ValueError("its attributes do not fit its inputs")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    return function


def _as_called(node: Node, inputs: list[Value]) -> onnx.NodeProto:
    """In a function's body, an input can have a name and still be left out by the caller."""
    names = ["" if value is None else name for name, value in zip(node.proto.input, inputs)]
    while names and not names[-1]:
        names.pop()
    proto = onnx.helper.make_node(node.proto.op_type, names, node.proto.output)
    proto.attribute.extend(node.proto.attribute)
    return proto


def _type_proto(value: Value) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(dtype_of(value).dtype), shape_of(value)
    )
