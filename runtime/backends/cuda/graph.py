"""Calls as a CUDA graph. It is built once. A replay updates only the nodes whose arguments or grids have changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tgd.runtime.backends.cuda.calls import Call
from tgd.runtime.backends.cuda.driver import Context, cu
from tgd.runtime.backends.interface import Frame
from tgd.runtime.expr import variables
from tgd.runtime.items import Symbol


class Graph:
    def __init__(self, context: Context, calls: Sequence[Call]) -> None:
        self._context, self._calls = context, calls
        self._by_slot: defaultdict[int, set[int]] = defaultdict(set)
        self._by_variable: defaultdict[str, set[int]] = defaultdict(set)
        self._addresses: dict[int, int] = {}
        self._values: dict[str, str] = {}
        self._stale = set(range(len(calls)))
        self._disabled: set[int] = set()
        self._nodes: list[Any] = []
        graph = context.call(cu.cuGraphCreate, 0)
        context.release_with(self, cu.cuGraphDestroy, graph)  # its nodes name those of the instance
        for number, call in enumerate(calls):
            args = call.launch.args
            for slot in (arg for arg in args if isinstance(arg, int)):
                self._by_slot[slot].add(number)
            for expr in (*call.launch.global_size, *(arg.value for arg in args if isinstance(arg, Symbol))):
                for variable in variables(expr):
                    self._by_variable[variable.name].add(number)
            before = self._nodes[-1:]
            self._nodes.append(context.call(cu.cuGraphAddKernelNode, graph, before, len(before), _parameters(call)))
        self.instance = context.call(cu.cuGraphInstantiate, graph, 0)
        context.release_with(self, cu.cuGraphExecDestroy, self.instance)

    def bind(self, frame: Frame) -> None:
        """Launches that are under way keep what they had."""
        for slot, users in self._by_slot.items():
            if self._addresses.get(slot) != (address := frame.memories[slot].address + frame.offsets[slot]):
                self._addresses[slot] = address
                self._stale |= users
        for name, users in self._by_variable.items():
            if self._values.get(name) != (value := repr(frame.values.get(name))):  # which tells 0.0 from -0.0
                self._values[name] = value
                self._stale |= users
        for number in self._stale:
            self._update(number, frame)
        self._stale.clear()

    def _update(self, number: int, frame: Frame) -> None:
        call, node = self._calls[number], self._nodes[number]
        call.bind(frame)
        if call.grid:
            self._context.call(cu.cuGraphExecKernelNodeSetParams, self.instance, node, _parameters(call))
        if bool(call.grid) == (number in self._disabled):  # a grid cannot be empty
            self._context.call(cu.cuGraphNodeSetEnabled, self.instance, node, int(bool(call.grid)))
            self._disabled ^= {number}


def _parameters(call: Call) -> Any:
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = call.function, call.parameters
    node.gridDimX, node.gridDimY, node.gridDimZ = call.grid or (1, 1, 1)
    node.blockDimX, node.blockDimY, node.blockDimZ = call.block
    return node
