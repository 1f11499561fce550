"""ONNX models on tgd's devices: `load` makes one a callable, and `backend` is ONNX's standard interface."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("ONNX models need the onnx package: pip install 'tgd[onnx]'", name="onnx")

from tgd.onnx import backend
from tgd.onnx.model import Model, load
from tgd.onnx.ports import Port

__all__ = ["Model", "Port", "backend", "load"]
