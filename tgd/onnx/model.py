"""A loaded model: it checks a call's inputs, and replays the graph that it captured for their shapes."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import onnx
import onnx.inliner

from tgd.client.cluster import Device
from tgd.client.jit import Sealed, jit
from tgd.client.lazy.nodes import Hold
from tgd.client.lazy.values import DifferentiableForm, mark
from tgd.client.tensor import Tensor
from tgd.client.tensor.base import pick_device
from tgd.compiler.ir.ops import Lineage
from tgd.compiler.ir.uop import toposort
from tgd.onnx import placement
from tgd.onnx.files import Source
from tgd.onnx.graph import Graph, Node, Reader, read_opset
from tgd.onnx.interpreter import evaluate
from tgd.onnx.operators import OLDEST
from tgd.onnx.ports import Port, check_inputs, disagreement, read_port
from tgd.onnx.values import Array, Home, NotKnown, Value, on_client, on_device
from tgd.runtime.dtypes import DType, as_dtype
from tgd.runtime.errors import FormatError

_SHAPE_SIZED = 16  # elements: an input that sets a shape is a vector of at most this many


def load(
    path: str | os.PathLike[str] | onnx.ModelProto,
    device: Device | Sequence[Device] | None = None,
    *,
    split: str | None = None,
) -> Model:
    """The model in an ONNX file, as a callable from a dict of inputs to a dict of tensors.

    Over several devices, a "batch" split gives each all the weights and a part of the batch. A "pipeline" split gives
    each a stretch of the graph, by its free memory. The default is the first, if there is a batch and room for that.
    """
    if split not in (None, "batch", "pipeline"):
        raise ValueError(f'the split is "batch" or "pipeline", not {split!r}')
    return Model(read(path), device, split)


class Parsed(NamedTuple):
    name: str
    graph: Graph
    inputs: dict[str, Port]
    defaulted: dict[str, Port]  # inputs that the model has a value for
    outputs: dict[str, Port]


def read(model: str | os.PathLike[str] | onnx.ModelProto) -> Parsed:
    """All that can be checked with no device."""
    source = Source(None if isinstance(model, onnx.ModelProto) else Path(model).expanduser())
    proto = model if isinstance(model, onnx.ModelProto) else source.read_model()
    opset = read_opset(proto, source)
    if proto.functions:
        try:
            proto = onnx.inliner.inline_local_functions(proto)
        except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
            raise source.damaged(str(error).splitlines()[0]) from None
    reader = Reader(source, opset)
    graph = reader.graph(proto.graph)
    inputs: dict[str, Port] = {}
    defaulted: dict[str, Port] = {}
    outputs: dict[str, Port] = {}
    stored = {tensor.name for tensor in proto.graph.initializer}
    for info in proto.graph.input:
        with reader.noting():
            (defaulted if info.name in stored else inputs)[info.name] = read_port(info)
    for info in proto.graph.output:
        with reader.noting():
            outputs[info.name] = read_port(info)
    if reader.missing:
        advice = f"; onnx.version_converter can bring it up to opset {OLDEST}" if opset < OLDEST else ""
        raise FormatError(f"{source.name} needs what tgd does not support: {', '.join(sorted(reader.missing))}{advice}")
    return Parsed(source.name, graph, inputs, defaulted, outputs)


class Model:
    """An ONNX model, as `tgd.onnx.load` returns it. Call it with a dict of inputs to get a dict of tensors.

    `inputs` and `outputs` map each name to its `Port`. `devices` are those that it runs on, and `split` is "batch",
    "pipeline", or None on one device.
    """

    def __init__(self, parsed: Parsed, device: Device | Sequence[Device] | None, split: str | None) -> None:
        self.inputs, self.outputs, self._defaulted = parsed.inputs, parsed.outputs, parsed.defaulted
        home = pick_device(device)
        self.devices = devices = home if isinstance(home, tuple) else (home,)
        if len(devices) > 1 and split is None:
            has_batch = any(port.shape and port.shape[0] != 1 for port in self.inputs.values())
            split = "batch" if has_batch and placement.fits_on_each(parsed.graph, devices) else "pipeline"
        self.split = split if len(devices) > 1 else None
        if self.split == "pipeline":
            homes = placement.pipeline(parsed.name, parsed.graph, devices)
        else:
            homes = placement.together(parsed.name, parsed.graph, devices if self.split else devices[0])
        self._forward = _Forward(parsed, homes, devices if self.split == "batch" else devices[0])
        self._captured = jit(self._forward, precompute=True)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """An input is an array, a tensor or nested lists. The call does not wait for its results."""
        values = check_inputs(inputs, self.inputs, self._defaulted)
        try:
            results = self._run(values)
        except ValueError as error:
            if clash := disagreement(values, self.inputs):
                raise ValueError(f"the inputs disagree: {clash}. That fails at {error}") from error
            raise
        lineage = max((x._node.lineage for x in values.values() if isinstance(x, Tensor)), default=Lineage.NONE)
        return results if lineage is Lineage.NONE else self._with_gradients(results, values, lineage)

    def _with_gradients(
        self, results: dict[str, Tensor], values: dict[str, Tensor | Array], lineage: Lineage
    ) -> dict[str, Tensor]:
        """A replay keeps nothing for a backward pass, so one that comes builds the graph again, as lazy operations."""
        forward = self._forward
        # As they are now: the caller may change its tensors and arrays before then.
        inputs = {name: Hold(x._node) if isinstance(x, Tensor) else x.copy() for name, x in values.items()}

        @functools.cache
        def again() -> dict[str, Hold]:
            known = {name: x for name, x in inputs.items() if not isinstance(x, Hold) and name in forward.read_inputs}
            rest = {
                name: Tensor(x.node) if isinstance(x, Hold) else x for name, x in inputs.items() if name not in known
            }
            tensors = {name: forward.place(name, x) for name, x in rest.items()}
            return {name: Hold(result._node) for name, result in forward.evaluate(tensors, known).items()}

        def marked(name: str, result: Tensor) -> Tensor:
            return (
                Tensor(mark(result._node, DifferentiableForm(lambda: again()[name], lineage)))
                if result.dtype.is_float
                else result
            )

        return {name: marked(name, result) for name, result in results.items()}

    def _run(self, values: dict[str, Tensor | Array]) -> dict[str, Tensor]:
        forward = self._forward
        while True:
            known = {name: _Known.of(on_client(value)) for name, value in values.items() if name in forward.read_inputs}
            tensors = {name: forward.place(name, value) for name, value in values.items() if name not in known}
            if forward.reads_results:
                results = forward(tensors, known)
                Tensor.realize(*results.values())
                return results
            try:
                return self._captured(tensors, known)
            except NotKnown:
                pass  # the trace has noted what it lacked

    def __deepcopy__(self, memo: object = None) -> Model:
        """It has no state that a copy could keep apart."""
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("an ONNX model cannot be pickled: pass its path, and load it again with tgd.onnx.load")

    def __repr__(self) -> str:
        return f"<ONNX model from {self.inputs} to {self.outputs}>"


class _Known(NamedTuple):
    """A small array, in a form that can be a part of a graph's key."""

    dtype: DType
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(array: Array) -> _Known:
        return _Known(as_dtype(array.dtype), array.shape, array.tobytes())

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype.dtype).reshape(self.shape)


class _Forward(Sealed):
    """The graph as a function of tensors. It learns from its traces which values the client has to know."""

    def __init__(self, parsed: Parsed, homes: dict[Node, Home], home: Home) -> None:
        self.__qualname__ = parsed.name
        self.read_inputs: set[str] = set()  # they set shapes, so each value of them has a graph of its own
        self.reads_results = False  # a shape depends on data, so no graph can be captured
        self._graph, self._homes, self._home = parsed.graph, homes, home
        self._entries = {name: homes[node] for node in reversed(parsed.graph.nodes) for name in node.reads}

    def place(self, name: str, value: Tensor | Array) -> Tensor:
        """An array goes straight to the device that needs it first."""
        home = self._entries.get(name, self._home)
        return value if isinstance(value, Tensor) else Tensor(value, home[0] if isinstance(home, tuple) else home)

    def __call__(self, tensors: dict[str, Tensor], known: dict[str, _Known]) -> dict[str, Tensor]:
        arrays = {name: value.array() for name, value in known.items()}
        try:
            return self.evaluate({name: tensor.detach() for name, tensor in tensors.items()}, arrays)
        except NotKnown as lack:
            below = toposort([lack.node])
            sources = {name: tensor for name, tensor in tensors.items() if tensor._node in below}
            if sources and all(tensor.ndim <= 1 and tensor.numel() <= _SHAPE_SIZED for tensor in sources.values()):
                self.read_inputs |= sources.keys()
            else:
                self.reads_results = True
            raise

    def evaluate(self, tensors: dict[str, Tensor], arrays: dict[str, Array]) -> dict[str, Tensor]:
        given: dict[str, Value] = {**tensors, **arrays}
        if isinstance(self._home, tuple):
            # The batch is the first axis of the input with the most axes. Where that is wrong, it costs only transfers.
            batch = max((tensor.shape for tensor in tensors.values()), key=len, default=())[:1]
            for name, tensor in tensors.items():
                is_batched = tensor.shape[:1] == batch and batch not in ((), (1,))
                given[name] = tensor.shard(self._home, 0 if is_batched else None)
        outputs = zip(self._graph.outputs, evaluate(self._graph, given, self._homes.__getitem__))
        return {name: x if isinstance(x, Tensor) else on_device(x, self._home) for name, x in outputs}
