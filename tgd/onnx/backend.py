"""ONNX's standard backend interface, on the default cluster's first device. Inputs and outputs are NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from tgd.client.cluster import Device, default_device
from tgd.onnx.model import Model, load, read
from tgd.onnx.operators import NEWEST
from tgd.runtime.errors import FormatError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = namedtupledict("Outputs", list(model.outputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The inputs are a dict, a list in the model's order, or its only one. Outputs go by position or by name."""
        if not isinstance(inputs, Mapping):
            values, names = inputs if isinstance(inputs, list | tuple) else [inputs], self._model.inputs
            if len(values) != len(names):
                raise ValueError(f"the model takes {len(names)} inputs, {names}, and got {len(values)}")
            inputs = dict(zip(names, values))
        return self._outputs(*(tensor.numpy() for tensor in self._model(inputs).values()))


def supports_device(device: str) -> bool:
    """Whether this name can be used. "CPU" stands for the default device, and "CUDA" for one that is a GPU."""
    return device == "CPU" or (device == "CUDA" and default_device().kind == "gpu")


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether tgd supports the device, and all the operators and types of the model."""
    try:
        read(model)
    except FormatError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str | Device = "CPU", **kwargs: Any) -> BackendRep:
    """Loads the model, and returns an object whose `run(inputs)` runs it. `device` may also be a `tgd.Device`."""
    if isinstance(device, str) and not supports_device(device):
        raise ValueError(f'the device is "CPU", "CUDA" if the default one is a GPU, or a Device; not {device!r}')
    return _Prepared(load(model, None if isinstance(device, str) else device))


def run_model(model: onnx.ModelProto, inputs: Any, device: str | Device = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Loads the model and runs it once. To run it again, `prepare` it instead."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str | Device = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Runs one node on a list of its inputs, at `opset_version` or else at the newest."""
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    given = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    # An output's declared type is only ever shown, so any will do.
    results = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output if name]
    opsets = [onnx.helper.make_opsetid("", kwargs.get("opset_version", NEWEST))]
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", given, results), opset_imports=opsets)
    return run_model(model, arrays, device)
