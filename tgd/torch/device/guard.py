"""Keeps Python out of PyTorch's device guard, where an exception would end the process.

The guard that PyTorch gives a device in Python calls Python to learn its own type, from C++ methods that must not
throw. That call raises if Ctrl-C has been pressed, or if the error of a backward hook is on its way up. No Python
callable avoids that, since the look-up before the call raises already. But the answer never changes. So the guard gets
a table of virtual methods in which those that ask are three machine instructions.
"""

from __future__ import annotations

import ctypes
import mmap
import platform

import torch

_PRIVATE_USE_1 = 20  # the number of the device type
# `return Stream{Device{20, 0}, 0}`. A Device and a DeviceType are the first bytes of that, in the same register.
_X86 = bytes.fromhex("b814000000 31d2 c3")  # mov eax, 20; xor edx, edx; ret
_ARM = bytes.fromhex("80028052 e1031faa c0035fd6")  # mov w0, 20; mov x1, xzr; ret
_CODE = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}
# Their places in `c10::impl::DeviceGuardImplInterface`, which are the same in all the versions that tgd accepts.
_METHODS = {"type": 0, "exchangeDevice": 1, "getDevice": 2, "getStream": 5, "exchangeStream": 9}
_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_HEADER = 2 * _WORD  # of a table, before its methods
_Table = ctypes.c_void_p * 48  # more than it has


def detach_from_python() -> None:
    """Where the processor is another, or the system refuses to run the code, the guard stays as it is."""
    if (code := _CODE.get(platform.machine())) is None:
        return
    guard = (ctypes.c_void_p * (_PRIVATE_USE_1 + 1)).in_dll(ctypes.CDLL(torch._C.__file__), _REGISTRY)[_PRIVATE_USE_1]
    assert guard
    pointer = ctypes.c_void_p.from_address(guard)
    assert pointer.value
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(page))
    page.write(ctypes.string_at(pointer.value - _HEADER, _HEADER + ctypes.sizeof(_Table)))
    table = _Table.from_address(start + _HEADER)
    for place in _METHODS.values():
        table[place] = start + page.tell()
    page.write(code)
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(page)), mmap.PROT_READ | mmap.PROT_EXEC):
        return
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))  # PyTorch outlives this module
    pointer.value = start + _HEADER
