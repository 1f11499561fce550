"""A built program of C, and the kernels that it exports."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from tgd.runtime import dtypes
from tgd.runtime.errors import CompileError, DeviceError
from tgd.runtime.items import Symbol
from tgd.runtime.wire.commands import Launch


class _Export(ctypes.Structure):
    _fields_ = (("run", ctypes.c_void_p), ("work", ctypes.c_long), ("signature", ctypes.c_char_p))


class Kernel(NamedTuple):
    address: int
    work: int  # about how many vector operations a group takes, at most
    signature: str  # for each argument, "*" for a buffer, or the size of a scalar


class Module:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._kernels: dict[str, Kernel] = {}

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            try:
                export = _Export.in_dll(self._library, f"kernel_{name}")
            except ValueError:
                raise CompileError(f"has no kernel {name!r} in that program") from None
            self._kernels[name] = Kernel(export.run, export.work, export.signature.decode())
        return self._kernels[name]

    def check(self, launch: Launch) -> None:
        if wrong := _mismatch(self.kernel(launch.name).signature, launch):
            raise DeviceError(f"cannot launch {launch.name}: {wrong}")


def _mismatch(signature: str, launch: Launch) -> str | None:
    if len(signature) != len(launch.args):
        return f"it takes {len(signature)} arguments, not {len(launch.args)}"
    for position, (wanted, arg) in enumerate(zip(signature, launch.args)):
        if wanted != _letter(arg):
            return f"argument {position} has to be a {'buffer' if wanted == '*' else f'scalar of {wanted} bytes'}"
    if max(launch.local_size) > 1:
        return f"a kernel in C has groups of one work-item, not {launch.local_size}"
    return None


def _letter(arg: int | bytes | Symbol) -> str:
    if isinstance(arg, int):
        return "*"
    return str(len(arg) if isinstance(arg, bytes) else dtypes.BY_NAME[arg.dtype].itemsize)
