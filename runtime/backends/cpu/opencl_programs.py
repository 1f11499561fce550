"""OpenCL C on the CPU device: PoCL runs it on the same host memory, and is loaded only when such a program arrives.

Launches go on PoCL's queue at once, so that it can refuse them, but are held back. A job on the pool lets them go
when their turn has come, and waits for them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from tgd.runtime import backends
from tgd.runtime.backends.cpu.memory import Memory
from tgd.runtime.backends.cpu.pool import Words
from tgd.runtime.backends.cpu.table import job_header
from tgd.runtime.backends.discovery import discover
from tgd.runtime.backends.interface import Frame
from tgd.runtime.backends.offers import Offer
from tgd.runtime.errors import CompileError, DeviceError, Error

_ENDLESS = 1 << 62  # as a kernel's work, so that a thread of the pool runs it, and never the engine's


@functools.cache
def _offer() -> Offer:
    try:
        [offer] = discover("opencl", cpu_devices=1).offers
    except DeviceError as error:
        raise CompileError(f"OpenCL C, and any kernel with work-groups, needs PoCL on a CPU, and tgd {error}") from None
    if not offer.details["shares_memory"]:
        raise CompileError(f"{offer.info.driver} cannot work on host memory: start the daemon with --backend opencl")
    return offer


class OpenclRunner:
    def __init__(self) -> None:
        [device] = backends.load("opencl").open_devices([_offer()])
        self.device: Any = device
        self.failure: Error | None = None
        self._held: deque[tuple[Callable[[], None], Callable[[], None]]] = deque()
        self._callback = ctypes.CFUNCTYPE(None)(self._run)
        self._rows = array("L", [ctypes.cast(self._callback, ctypes.c_void_p).value or 0, _ENDLESS, 0, 0])

    def frame(self, frame: Frame, slots: Iterable[int]) -> Frame:
        """The same, with PoCL's buffers in these slots."""
        return frame._replace(memories=cast(Any, {slot: self._buffer(frame.memories[slot]) for slot in slots}))

    @contextlib.contextmanager
    def in_turn(self, submit: Callable[[Words], object]) -> Iterator[None]:
        """What is launched on the device meanwhile is run by a job, which `submit` is given."""
        release = self.device.queue.hold()
        try:
            yield
        finally:
            end = self.device.flush()
            self._held.append((release, end.wait if end else lambda: None))
            submit(job_header(self._rows) + array("L", [1, 1, 1]))

    def _buffer(self, memory: Memory) -> object:
        if memory.opencl_buffer is None:
            memory.opencl_buffer = self.device.wrap(memory.host)
        return memory.opencl_buffer

    def _run(self) -> None:
        """On a thread of the pool."""
        release, wait = self._held.popleft()
        release()
        try:
            wait()
        except Error as error:
            self.failure = error
