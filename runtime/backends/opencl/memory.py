"""An OpenCL buffer."""

from __future__ import annotations

import numpy as np
import pyopencl as cl

from tgd.runtime.backends import interface
from tgd.runtime.backends.opencl.errors import driver_errors
from tgd.runtime.devices import format_bytes
from tgd.runtime.errors import OutOfMemory


class Memory(interface.Memory):
    """On a CPU it stands on host memory, which copies reach without waiting behind the driver's kernels."""

    __slots__ = ("_copies", "_sub_buffers", "buffer", "identity")

    def __init__(self, copies: cl.CommandQueue, size: int, host: memoryview | None) -> None:
        self.identity = object()  # stands for this memory without keeping it alive
        self.host = host
        self._copies = copies
        self._sub_buffers: dict[tuple[int, int], cl.Buffer] = {}
        try:
            if host is None:
                self.buffer = cl.Buffer(copies.context, cl.mem_flags.READ_WRITE, size)
                # A driver may put the allocation off, and would then run out in the middle of a graph.
                cl.enqueue_copy(copies, self.buffer, np.zeros(1, np.uint8))
            else:
                self.buffer = cl.Buffer(copies.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        except (MemoryError, cl.Error) as error:
            raise OutOfMemory(f"cannot hold {format_bytes(size)}: {error}") from None

    def sub_buffer(self, offset: int, size: int) -> cl.Buffer | None:
        """A range of the buffer, as a kernel takes it."""
        if size and (offset, size) not in self._sub_buffers:
            self._sub_buffers[offset, size] = self.buffer.get_sub_region(offset, size)
        return self._sub_buffers.get((offset, size))

    def store(self, offset: int, data: memoryview) -> None:
        if self.host is not None:
            self.host[offset : offset + len(data)] = data
        elif len(data):
            with driver_errors("a write"):
                cl.enqueue_copy(self._copies, self.buffer, data, dst_offset=offset)

    def load(self, offset: int, size: int) -> memoryview:
        if self.host is not None:
            return self.host[offset : offset + size]
        data = np.empty(size, np.uint8)
        if size:
            with driver_errors("a read"):
                cl.enqueue_copy(self._copies, data, self.buffer, src_offset=offset)
        return data.data

    def copy_from(self, offset: int, source: interface.Memory, source_offset: int, size: int) -> None:
        """Directly within a platform, and through host memory otherwise."""
        is_on_devices = size and self.host is None and source.host is None
        if is_on_devices and isinstance(source, Memory) and self._copies.context == source._copies.context:
            with driver_errors("a copy"):
                # The driver may move all of a source to this device, so that is only the part which is needed.
                skipped = source_offset % (max(d.mem_base_addr_align for d in self._copies.context.devices) // 8)
                part = source.buffer.get_sub_region(source_offset - skipped, size + skipped)
                cl.enqueue_copy(
                    self._copies, self.buffer, part, byte_count=size, src_offset=skipped, dst_offset=offset
                ).wait()
        else:
            super().copy_from(offset, source, source_offset, size)

    def enqueue_copy(self, queue: cl.CommandQueue, offset: int, source: Memory, start: int, size: int) -> cl.Event:
        return cl.enqueue_copy(queue, self.buffer, source.buffer, byte_count=size, src_offset=start, dst_offset=offset)
