"""`torch.accelerator`, which PyTorch points at any device from outside as soon as that is registered.

Libraries would then choose tgd for programs that have not asked for it, and most know only the usual devices. So where
the machine has no accelerator of its own, PyTorch goes on saying so. Where it has one, that can no longer be reached
through `torch.accelerator`, since the C++ side takes no other answer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tgd.torch.device import module
from tgd.torch.lazy.tape import open_tapes

_QUESTIONS = ("_accelerator_getAccelerator", "_get_accelerator")


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """The device is registered within the block."""
    before = {name: getattr(torch._C, name)() for name in _QUESTIONS}
    yield
    for name, device in before.items():
        setattr(torch._C, name, _answering(device, getattr(torch._C, name)))
    # These would fail, as they ask for an allocator and streams in C++.
    torch._C._accelerator_isAllocatorInitialized = lambda: False  # so it has no cache and no statistics
    torch._C._accelerator_resetPeakStats = torch._C._accelerator_resetAccumulatedStats = lambda index: None
    torch._C._accelerator_getMemoryInfo = module.mem_get_info
    torch._C._accelerator_synchronizeDevice = lambda index: module.synchronize() if open_tapes() else None


def _answering(own: torch.device | None, ask: Callable[..., Any]) -> Callable[..., Any]:
    def answer(*args: Any, **kwargs: Any) -> Any:
        is_there = own is not None and own.type != "cpu" and torch.get_device_module(own).is_available()
        return ask(*args, **kwargs) if is_there else own

    return answer
