"""Calls as a CUDA graph. It is built once. A replay updates only the nodes whose arguments or grids have changed."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tgd.runtime.backends.cuda.calls import Call
from tgd.runtime.backends.cuda.driver import Context, cu
from tgd.runtime.backends.cuda.matmuls import MatmulCall
from tgd.runtime.backends.cuda.stream import Stream
from tgd.runtime.backends.interface import Frame
from tgd.runtime.expr import variables
from tgd.runtime.items import Symbol

# Other threads may allocate meanwhile, and this one may free memory. Neither has to do with what is captured.
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class Graph:
    is_empty = False

    def __init__(self, stream: Stream, calls: Sequence[Call | MatmulCall]) -> None:
        self._stream, self._calls = stream, calls
        self._by_slot: defaultdict[int, set[int]] = defaultdict(set)
        self._by_variable: defaultdict[str, set[int]] = defaultdict(set)
        self._addresses: dict[int, int] = {}
        self._values: dict[str, str] = {}
        self._stale = set(range(len(calls)))
        self._instance: _Instance | None = None
        for number, call in enumerate(calls):
            args = call.launch.args
            for slot in (arg for arg in args if isinstance(arg, int)):
                self._by_slot[slot].add(number)
            for expr in (*call.launch.global_size, *(arg.value for arg in args if isinstance(arg, Symbol))):
                for variable in variables(expr):
                    self._by_variable[variable.name].add(number)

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
            self._calls[number].bind(frame)
        if not (self._instance and all(self._instance.update(number) for number in self._stale)):
            for call in self._calls:  # which a profile may have bound to other frames
                call.bind(frame)
            self._instance = _Instance(self._stream, self._calls)
        self._stale.clear()

    def enqueue(self, stream: Any) -> None:
        assert self._instance
        self._stream.context.call(cu.cuGraphLaunch, self._instance.handle, stream)


class _Instance:
    """A chain of nodes, of calls that are bound. A product is a child graph of whatever the library launches."""

    def __init__(self, stream: Stream, calls: Sequence[Call | MatmulCall]) -> None:
        self._stream, self._calls, context = stream, calls, stream.context
        self._nodes: list[Any] = []
        self._disabled: set[int] = set()
        graph = context.call(cu.cuGraphCreate, 0)
        context.release_with(self, cu.cuGraphDestroy, graph)  # its nodes name those of the instance
        for call in calls:
            after = graph, self._nodes[-1:], len(self._nodes[-1:])
            if isinstance(call, Call):
                self._nodes.append(context.call(cu.cuGraphAddKernelNode, *after, _parameters(call)))
            else:
                with _captured(context, stream.for_capture, call) as child:
                    self._nodes.append(context.call(cu.cuGraphAddChildGraphNode, *after, child))
        self.handle = context.call(cu.cuGraphInstantiate, graph, 0)
        context.release_with(self, cu.cuGraphExecDestroy, self.handle)
        for number in (number for number, call in enumerate(calls) if isinstance(call, Call) and call.is_empty):
            self.update(number)

    def update(self, number: int) -> bool:
        """Whether the driver took the change. It may refuse one to the library's kernels."""
        call, node, context = self._calls[number], self._nodes[number], self._stream.context
        if isinstance(call, MatmulCall):
            with _captured(context, self._stream.for_capture, call) as child:
                return not cu.cuGraphExecChildGraphNodeSetParams(self.handle, node, child)[0]
        if not call.is_empty:
            context.call(cu.cuGraphExecKernelNodeSetParams, self.handle, node, _parameters(call))
        if call.is_empty != (number in self._disabled):  # a grid cannot be empty
            context.call(cu.cuGraphNodeSetEnabled, self.handle, node, int(not call.is_empty))
            self._disabled ^= {number}
        return True


@contextlib.contextmanager
def _captured(context: Context, stream: Any, call: MatmulCall) -> Iterator[Any]:
    context.call(cu.cuStreamBeginCapture, stream, _RELAXED)
    try:
        call.enqueue(stream)
    finally:
        graph = context.call(cu.cuStreamEndCapture, stream)
    try:
        yield graph
    finally:
        context.call(cu.cuGraphDestroy, graph)


def _parameters(call: Call) -> Any:
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = call.function, call.parameters
    node.gridDimX, node.gridDimY, node.gridDimZ = call.grid or (1, 1, 1)
    node.blockDimX, node.blockDimY, node.blockDimZ = call.block
    return node
