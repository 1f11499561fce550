"""The element types of tensors. NumPy's types, and their names, are accepted in their place."""

import sys
from types import ModuleType

from tgd.runtime.dtypes import (
    DType,
    bfloat16,
    bool,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

half, float, double = float16, float32, float64
short, int, long = int16, int32, int64
default_float, default_int = float32, int32  # what Python's numbers become

# `float` and `int` are left out, or `import *` would hide Python's.
__all__ = [
    "DType",
    "bfloat16",
    "bool",
    "default_float",
    "default_int",
    "double",
    "float16",
    "float32",
    "float64",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "long",
    "short",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]


class _WithFixedDefaults(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        if name in ("default_float", "default_int") and value != getattr(self, name):
            raise AttributeError(f"{name} is always {getattr(self, name)}: pass dtype= where a tensor is made")
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _WithFixedDefaults
