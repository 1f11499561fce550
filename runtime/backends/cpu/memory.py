"""Host memory, which kernels and sockets both reach by its address."""

from __future__ import annotations

from tgd.runtime.backends import host, interface

ALIGNMENT = 128


class Memory(interface.Memory):
    __slots__ = ("address", "opencl_buffer")
    host: memoryview

    def __init__(self, size: int) -> None:
        self.host, self.address = host.allocate(size, ALIGNMENT)
        self.opencl_buffer: object = None  # as an OpenCL buffer, once a program has needed that

    def store(self, offset: int, data: memoryview) -> None:
        self.host[offset : offset + len(data)] = data

    def load(self, offset: int, size: int) -> memoryview:
        return self.host[offset : offset + size]
