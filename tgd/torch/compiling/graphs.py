"""An FX graph in two parts: the work for the device, and the views that its outputs are of that work's results.

The views are made on the real tensors afterwards. So outputs alias each other and the inputs as they do in eager code,
and a transposed weight that is saved for the backward pass is no copy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg

from tgd.torch.lazy.windows import dense_strides, outermost_first
from tgd.torch.operators.table import aten


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_on_cpu(node: object) -> bool:
    return isinstance(node, Node) and is_tensor(node) and node.meta["val"].device.type == "cpu"


def axis_order(example: torch.Tensor) -> list[int]:
    strides = [size.node.hint if isinstance(size, torch.SymInt) else size for size in example.stride()]
    return outermost_first(strides)


def _is_view(node: Node) -> bool:
    op = node.args[0].target if node.target is operator.getitem else node.target
    return getattr(op, "is_view", False) or op is aten._unsafe_view.default


class Graph:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.outputs: Sequence[Any] = module.graph.output_node().args[0]
        # Such an operator sees the memory around an input, which a stand-in for that lacks.
        strided = (
            node for node in module.graph.nodes if node.op == "call_function" and "as_strided" in str(node.target)
        )
        self.uses_strides = any(base_of(node.args[0]).op == "placeholder" for node in strided)
        found: dict[Node, None] = {}
        stack = [output for output in self.outputs if isinstance(output, Node)][::-1]
        while stack:
            if _is_view(node := stack.pop()):
                stack += node.all_input_nodes
            elif node.op != "placeholder":
                found[node] = None
        self.results = [node for node in found if is_tensor(node)]
        self.numbers = [node for node in found if not is_tensor(node)]

    def run(self, args: Sequence[Any], home: torch.device) -> tuple[list[torch.Tensor], list[Any]]:
        """The results and the numbers. What the graph has on the CPU is computed on `home`."""
        interpreter = _OnDevice(self.module, home, {*self.results, *self.numbers})
        interpreter.run(*args)
        return [interpreter.kept[node] for node in self.results], [interpreter.kept[node] for node in self.numbers]


def base_of(node: Node) -> Node:
    while _is_view(node):
        node = node.args[0]
    return node


def viewer(known: Mapping[Node, Any]) -> Callable[[Any], Any]:
    """Gives an output, from the inputs, the results and the numbers."""
    values = dict(known)

    def value(node: Any) -> Any:
        if isinstance(node, Node) and node not in values:
            values[node] = node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))
        return values[node] if isinstance(node, Node) else node

    return value


def _lying_as(example: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The graph's views were traced for the example's strides, and the CPU may choose others than the device does."""
    strides = dense_strides(value.shape, axis_order(example))
    if all(size < 2 or have == wanted for size, have, wanted in zip(value.shape, value.stride(), strides)):
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)


class _OnDevice(Interpreter):  # type: ignore[misc]
    def __init__(self, module: GraphModule, home: torch.device, wanted: set[Node]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.kept: dict[Node, Any] = {}
        self._home, self._wanted = home, wanted

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node.op == "get_attr" and isinstance(value, torch.Tensor) and value.is_cpu:
            value = value.to(self._home)
        elif node.op == "call_function" and is_tensor(node) and not _is_view(node):
            value = _lying_as(node.meta["val"], value)
        if node in self._wanted:
            self.kept[node] = value
        return value

    def fetch_args_kwargs_from_env(self, node: Node) -> Any:
        device = node.meta["val"].device if is_tensor(node) and not is_on_cpu(node) else self._home

        def fetch(source: Node) -> Any:
            return self.env[source].to(device) if is_on_cpu(source) else self.env[source]

        kwargs = dict(map_arg(node.kwargs, fetch))
        if any(each.name == "device" for each in getattr(getattr(node.target, "_schema", None), "arguments", ())):
            kwargs["device"] = device
        return map_arg(node.args, fetch), kwargs
