"""The bindings, with tgd's errors in the place of their status codes, and a card's context."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from tgd.runtime.backends.cuda.extras import EXTRAS
from tgd.runtime.errors import DeviceError, OutOfMemory

try:
    from cuda.bindings import driver as cu
    from cuda.bindings import nvrtc
    from cuda.pathfinder import load_nvidia_dynamic_lib
except ImportError:
    raise DeviceError(f"is not installed: {EXTRAS}") from None

__all__ = ["Context", "call", "cu", "load_nvidia_dynamic_lib", "nvrtc"]


def call(function: Callable[..., Any], *args: Any) -> Any:
    """The function's one result, or else a list of them."""
    try:
        status, *results = function(*args)
    except (RuntimeError, OSError) as error:  # the driver, or this function of it, is missing
        raise DeviceError(f"cannot call {function.__name__}: {error}") from None
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemory(f"ran out of memory in {function.__name__}")
    if status:
        raise DeviceError(f"failed at {function.__name__}: {status.name}")
    return results[0] if len(results) == 1 else results


class Context:
    """A card's primary context. Which one is current is a matter of each thread, so every call sees to that."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.card = ordinal, call(cu.cuDeviceGet, ordinal)
        self.handle = call(cu.cuDevicePrimaryCtxRetain, self.card)

    def enter(self) -> None:
        call(cu.cuCtxSetCurrent, self.handle)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        self.enter()
        return call(function, *args)

    def new_stream(self) -> Any:
        return self.call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def release_with(self, owner: object, function: Callable[[Any], Any], handle: Any) -> None:
        weakref.finalize(owner, self._release, function, handle).atexit = False

    def _release(self, function: Callable[[Any], Any], handle: Any) -> None:
        """It may come between any two calls of this thread. After a fault it fails, and nothing is left to release."""
        if not cu.cuCtxPushCurrent(self.handle)[0]:
            function(handle)
            cu.cuCtxPopCurrent()
