"""One OpenCL device: its memory, its programs, and a queue each for compute and for copies."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import pyopencl as cl

from tgd.runtime.backends import host, interface
from tgd.runtime.backends.interface import Frame, Step, Times
from tgd.runtime.backends.opencl.errors import translate
from tgd.runtime.backends.opencl.executable import Executable, enqueue_step
from tgd.runtime.backends.opencl.memory import Memory
from tgd.runtime.backends.opencl.module import Module
from tgd.runtime.backends.opencl.queue import Fence, Queue, read_times

_PAGE = 4096
# It triples an array, and then tells whether it was compiled for an x86 CPU without AVX-512.
PROBE_SOURCE = """__kernel void probe(__global int *x) {
  x[get_global_id(0)] *= 3;
#if defined(__x86_64__) && !defined(__AVX512F__)
  x[64] = 1;
#endif
}"""


class Device(interface.Device):
    poll_seconds = 150e-6  # a short kernel is over before a thread could be woken to wait for it

    def __init__(self, handle: cl.Device, context: cl.Context, shares_memory: bool) -> None:
        self.queue = Queue(context, handle, shares_memory)
        self._copies = cl.CommandQueue(context, handle)

    def allocate(self, size: int) -> Memory:
        return Memory(self._copies, size, host.allocate(size, _PAGE)[0] if self.queue.shares_memory else None)

    def wrap(self, memory: memoryview) -> Memory:
        """Host memory of another back end's, as a buffer of this device."""
        return Memory(self._copies, len(memory), memory)

    def build(self, source: str, format: str) -> Module:
        return Module(self._copies, source)

    def launch(self, step: Step, modules: Mapping[int, Module], frame: Frame) -> Fence:
        before = time.monotonic_ns()
        return Fence(self.queue, [enqueue_step(self.queue, step, modules, frame)], before)

    def prepare(self, steps: Sequence[Step], modules: Mapping[int, Module]) -> Executable:
        return Executable(self.queue, steps, modules)

    def flush(self) -> Fence | None:
        if self.queue.last_event is None:
            return None
        try:
            self.queue.compute.flush()
        except cl.Error as error:
            raise translate(error, "a flush") from None
        return Fence(self.queue)

    def set_profiling(self, is_on: bool) -> None:
        self.queue.set_profiling(is_on)

    def times(self, fences: Sequence[Fence]) -> Times:
        return read_times(fences, self.queue.tick)

    def warm_up(self) -> None:
        """A driver's first build is its slowest, also of what it has cached, as it has this one."""
        Module(self._copies, PROBE_SOURCE).new_kernel("probe")
