"""A model's inputs and outputs as it declares them, and the check of what a caller passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tgd.client.lazy.arrays import as_array
from tgd.client.tensor import Tensor
from tgd.compiler.sizes import is_static
from tgd.onnx.values import Array, Unsupported, element_type
from tgd.runtime.dtypes import DType


@dataclass(frozen=True)
class Port:
    """The type and shape that a model declares for one of its inputs or outputs.

    A size in the shape is a number, or a name for one that may vary. A shape of None allows any.
    """

    dtype: DType
    shape: tuple[int | str, ...] | None

    def __repr__(self) -> str:
        return f"{self.dtype}[{'...' if self.shape is None else ', '.join(map(str, self.shape))}]"


def read_port(info: onnx.ValueInfoProto) -> Port:
    if not info.type.HasField("tensor_type"):
        kind = (info.type.WhichOneof("value") or "untyped").removesuffix("_type").replace("_", " ")
        raise Unsupported(f"{kind} inputs and outputs")
    declared = info.type.tensor_type
    sizes = (
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or "?"
        for size in declared.shape.dim
    )
    return Port(element_type(declared.elem_type), tuple(sizes) if declared.HasField("shape") else None)


def check_inputs(
    given: Mapping[str, Any], required: Mapping[str, Port], optional: Mapping[str, Port]
) -> dict[str, Tensor | Array]:
    """The inputs in the model's order, each as a tensor or an array."""
    ports, expected = {**required, **optional}, ", ".join(f"{name}: {port}" for name, port in required.items())
    if not isinstance(given, Mapping):
        raise TypeError(f"the model takes a dict of inputs ({expected}), not {type(given).__name__}")
    if strange := [name for name in given if name not in ports]:
        raise ValueError(f"the model has no input {strange[0]!r}; it takes {expected or 'none'}")
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"input {missing[0]!r} is missing; the model takes {expected}")
    return {name: _checked(name, given[name], port) for name, port in ports.items() if name in given}


def _checked(name: str, given: Any, port: Port) -> Tensor | Array:
    try:
        value = given if isinstance(given, Tensor) else _array(given, port.dtype)
    except ValueError as error:
        raise ValueError(f"input {name!r} has to be {port}: {error}") from None
    shape, dtype = value.shape, value.dtype.name
    complaint = f"input {name!r} has to be {port}, not {dtype}{list(shape)}"
    if dtype != port.dtype.name:
        raise TypeError(complaint)
    wanted = shape if port.shape is None else port.shape
    if not is_static(shape) or len(shape) != len(wanted):
        raise ValueError(complaint)
    if any(isinstance(size, int) and size != actual for size, actual in zip(wanted, shape)):
        raise ValueError(complaint)
    return value if isinstance(value, Tensor) else value.astype(port.dtype.dtype, copy=False)


def _array(given: Any, dtype: DType) -> Array:
    """Python's numbers have no width, so they take the port's, as long as they are of its kind."""
    if type(given) not in (list, tuple, bool, int, float):
        return as_array(given, None)
    plain, kinds = np.asarray(given), "biuf" if dtype.is_float else "iu" if dtype.is_integer else "b"
    return as_array(given, dtype if plain.dtype.kind in kinds or not plain.size else None)


def disagreement(inputs: Mapping[str, Tensor | Array], ports: Mapping[str, Port]) -> str | None:
    """Exporters give one name to sizes that may differ, so this is only asked once a call has failed."""
    seen: defaultdict[str, dict[Any, str]] = defaultdict(dict)
    for name, port in ports.items():
        for label, size in zip(port.shape or (), inputs[name].shape):
            if isinstance(label, str) and label != "?":
                seen[label].setdefault(size, f"{size} in {name!r}")
    clashes = (f"{label} is {' and '.join(sizes.values())}" for label, sizes in seen.items() if len(sizes) > 1)
    return next(clashes, None)
