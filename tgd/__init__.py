"""tgd: the accelerators of several machines, from one Python program.

Names are imported on first use, so that a daemon never loads the compiler and the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from tgd.runtime import settings as _settings
from tgd.runtime.errors import (
    AuthError,
    CaptureError,
    CompileError,
    DeviceError,
    Error,
    FormatError,
    HostLost,
    KernelOptError,
    OutOfMemory,
    ProtocolError,
)

if TYPE_CHECKING:
    from tgd import compiler, dtypes, models, nn
    from tgd import onnx as onnx  # these three need extras, so `import *` leaves them out
    from tgd import ray as ray
    from tgd import torch as torch
    from tgd.client.cluster import Cluster, Device, Graph, connect, local
    from tgd.client.collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
    from tgd.client.export import export_cuda
    from tgd.client.files import load, save
    from tgd.client.jit import jit
    from tgd.client.kernels.choices import opt_in
    from tgd.client.kernels.tuning import tune
    from tgd.client.profiling import profile
    from tgd.client.raw import RawKernel
    from tgd.client.recording import record_rewrites
    from tgd.client.tensor import Tensor
    from tgd.compiler import AxisType, KernelInfo, Opt, OptOps, UOp, Variable
    from tgd.runtime.buffer import Buffer, Program
    from tgd.runtime.items import Estimates, ExecItem

__version__ = "0.2.0.dev0"
__all__ = [
    "AuthError",
    "AxisType",
    "Buffer",
    "CaptureError",
    "Cluster",
    "CompileError",
    "Device",
    "DeviceError",
    "Error",
    "Estimates",
    "ExecItem",
    "FormatError",
    "Graph",
    "HostLost",
    "KernelInfo",
    "KernelOptError",
    "Opt",
    "OptOps",
    "OutOfMemory",
    "Program",
    "ProtocolError",
    "RawKernel",
    "Tensor",
    "UOp",
    "Variable",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "compiler",
    "connect",
    "dtypes",
    "export_cuda",
    "jit",
    "load",
    "local",
    "models",
    "nn",
    "opt_in",
    "profile",
    "record_rewrites",
    "reduce_scatter",
    "save",
    "tune",
]

_SUBMODULES = ("compiler", "dtypes", "models", "nn", "onnx", "ray", "torch")
_HOMES = {
    "client.cluster": ("Cluster", "Device", "Graph", "connect", "local"),
    "client.collectives": ("all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"),
    "client.export": ("export_cuda",),
    "client.files": ("load", "save"),
    "client.jit": ("jit",),
    "client.kernels.choices": ("opt_in",),
    "client.kernels.tuning": ("tune",),
    "client.profiling": ("profile",),
    "client.raw": ("RawKernel",),
    "client.recording": ("record_rewrites",),
    "client.tensor": ("Tensor",),
    "compiler": ("AxisType", "KernelInfo", "Opt", "OptOps", "UOp", "Variable"),
    "runtime.buffer": ("Buffer", "Program"),
    "runtime.items": ("Estimates", "ExecItem"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"tgd.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(importlib.import_module(f"tgd.{home}"), name)
                return value
        raise AttributeError(f"module 'tgd' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


if _recording := _settings.viz():
    importlib.import_module("tgd.client.recording").record_program(_recording)
