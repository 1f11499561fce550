"""Lowers a graph whose sizes vary, so that one compiled form serves a whole range of them.

Each size lies in a range whose top is a power of two, and tensors take the memory that they would at that top.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Shape, Size, UOp, as_index
from tgd.compiler.sizes import tidy
from tgd.torch.compiling.graphs import Graph, is_on_cpu
from tgd.torch.lazy.templates import Context, Slot, Spec
from tgd.torch.lazy.tracing import call
from tgd.torch.lazy.transfers import uploaded
from tgd.torch.lazy.types import Unsupported, tgd_device, tgd_type
from tgd.torch.operators import LOWERINGS, TAKING_SLOTS
from tgd.torch.operators.table import lower, shaped_like

Symbols = Mapping[Any, Size]  # by PyTorch's expression for each
_LEAST_TOP = 16


def _either(of_numbers: Any, of_sizes: Any) -> Any:
    return lambda a, b: of_sizes(as_index(a), b) if UOp in (type(a), type(b)) else of_numbers(a, b)


_OPERATIONS = {  # by the names of PyTorch's classes for them
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Pow": lambda base, power: functools.reduce(operator.mul, [base] * power),
    "Max": _either(max, UOp.maximum),
    "Min": _either(min, UOp.minimum),
}


def range_of(size: int) -> tuple[int, int]:
    """PyTorch has graphs of their own for the sizes 0 and 1."""
    if size < 2:
        return size, size
    top = max(1 << (size - 1).bit_length(), _LEAST_TOP)
    return 2 if top == _LEAST_TOP else top // 2 + 1, top


def symbols_of(graph: Graph, args: Sequence[Any]) -> dict[Any, int]:
    """The value of each size that varies."""
    found: dict[Any, int] = {}
    for node, arg in zip(graph.inputs, args):
        pairs = (
            zip(node.meta["val"].shape, arg.shape) if isinstance(arg, torch.Tensor) else [(node.meta.get("val"), arg)]
        )
        found |= {size.node.expr: value for size, value in pairs if isinstance(size, torch.SymInt)}
    return {symbol: value for symbol, value in found.items() if symbol.is_Symbol}


def floats_of(graph: Graph, args: Sequence[Any], expressions: Sequence[Any], symbols: Symbols) -> list[float]:
    """The values of floats that are made of sizes, such as a mean's factor."""
    pairs = zip((node.meta.get("val") for node in graph.inputs), args) if expressions else ()
    known = {example.node.expr: arg for example, arg in pairs if isinstance(example, torch.SymFloat)}
    return [float(expression.subs(known).subs(symbols)) for expression in expressions]


def evaluate(size: Any, symbols: Symbols) -> Any:
    if isinstance(size, torch.SymInt):
        return _evaluate(size.node.expr, symbols)
    if isinstance(size, torch.SymFloat) and UOp not in map(type, symbols.values()):
        return float(size.node.expr.subs(symbols))
    if not isinstance(size, int | float):
        raise Unsupported("a number that varies, and is no size")
    return size


def _evaluate(expression: Any, symbols: Symbols) -> Size:
    if expression.is_Integer:
        return int(expression)
    if expression in symbols:
        return symbols[expression]
    if (operation := _OPERATIONS.get(type(expression).__name__)) is None:
        raise Unsupported(f"the size {expression}")
    return tidy(functools.reduce(operation, [_evaluate(part, symbols) for part in expression.args]))


def shape_of(example: torch.Tensor, symbols: Symbols) -> Shape:
    return tuple(evaluate(size, symbols) for size in example.shape)


def lowered(
    graph: Graph, context: Context, inputs: Mapping[Node, Tensor], symbols: Symbols, slots: Iterator[Slot]
) -> tuple[list[Tensor], list[Any]]:
    """The graph's results, and the floats that each call has to give, in the next `slots`.

    An operator that needs a fixed size raises ValueError, TypeError or Unsupported.
    """
    values: dict[Node, Any] = dict(inputs)
    floats: list[Any] = []

    def operand(user: Node, device: Device, node: Node) -> Any:
        if node in values:
            return values[node].to(device) if is_on_cpu(node) else values[node]
        if isinstance(example := node.meta.get("val"), torch.SymFloat) and user.target in TAKING_SLOTS:
            floats.append(example.node.expr)
            return next(slots)
        return evaluate(example, symbols)

    for node in graph.module.graph.nodes:
        example = node.meta.get("val")
        examples = tree_leaves(example)
        if node.op in ("placeholder", "output") or not any(isinstance(leaf, torch.Tensor) for leaf in examples):
            continue
        first = next(leaf for leaf in examples if leaf is not None)
        device = context.device if first.device.type == "cpu" else tgd_device(first.device, context.device._cluster)
        if node.op == "get_attr":
            values[node] = _constant(context, operator.attrgetter(node.target)(graph.module), device)
            continue
        args, kwargs = map_arg((node.args, node.kwargs), functools.partial(operand, node, device))
        if node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif node.target in LOWERINGS and not _takes_masks(node):
            specs = [None if x is None else Spec(shape_of(x, symbols), tgd_type(x.dtype)) for x in examples]
            values[node] = shaped_like(example, lower(context.expecting(specs, device), node.target, args, kwargs))
        elif node.target is torch.ops.prims.convert_element_type.default:
            values[node] = args[0].cast(tgd_type(first.dtype))
        elif node.target is torch.ops.prims.iota.default:
            values[node] = (Tensor._iota(args[0], device).long() * kwargs["step"] + kwargs["start"]).cast(
                tgd_type(first.dtype)
            )
        elif "device" in kwargs or any(isinstance(leaf, UOp) for leaf in tree_leaves((args, kwargs))):
            raise Unsupported("sizes that vary")
        else:
            values[node] = call(context, node.target, *args, **kwargs)
    return [values[node] for node in graph.results], floats


def _takes_masks(node: Node) -> bool:
    indices = node.args[1] if "index" in str(node.target) and isinstance(node.args[1], list) else ()
    return any(index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices)


def _constant(context: Context, tensor: torch.Tensor, device: Device) -> Any:
    return call(context, lambda: uploaded(tensor, device) if tensor.is_cpu else tensor)
