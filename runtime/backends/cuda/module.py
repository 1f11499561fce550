"""A program that is loaded on a card, and its kernels."""

from __future__ import annotations

from typing import Any

from tgd.runtime import dtypes
from tgd.runtime.backends.cuda.cubins import Cubin
from tgd.runtime.backends.cuda.driver import Context, cu
from tgd.runtime.errors import CompileError, DeviceError
from tgd.runtime.items import Symbol
from tgd.runtime.wire.commands import Launch

_POINTER = 8


class Module:
    def __init__(self, context: Context, cubin: Cubin) -> None:
        handle = context.call(cu.cuModuleLoadData, cubin.code)
        context.release_with(self, cu.cuModuleUnload, handle)
        self.context, self._sizes = context, cubin.kernels
        self._functions = {name: context.call(cu.cuModuleGetFunction, handle, name.encode()) for name in cubin.kernels}

    def function(self, launch: Launch) -> Any:
        """The kernel, if the arguments fit it. The driver would read past one that is too small."""
        if (wanted := self._sizes.get(launch.name)) is None:
            names = ", ".join(self._sizes)
            raise CompileError(f'has no kernel {launch.name!r} in that program, only: {names}. Is it extern "C"?')
        if (given := list(map(size_of, launch.args))) != wanted:
            raise DeviceError(f"cannot launch {launch.name}: it takes arguments of {wanted} bytes, not {given}")
        return self._functions[launch.name]


def size_of(arg: int | bytes | Symbol) -> int:
    return (
        _POINTER if isinstance(arg, int) else len(arg) if isinstance(arg, bytes) else dtypes.BY_NAME[arg.dtype].itemsize
    )
