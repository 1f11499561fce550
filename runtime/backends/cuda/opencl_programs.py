"""OpenCL C on a CUDA device. It runs through an OpenCL driver on copies of its buffers, while the engine waits."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, cast

from tgd.runtime import backends
from tgd.runtime.backends.cuda.driver import Context, cu
from tgd.runtime.backends.discovery import discover
from tgd.runtime.backends.interface import Frame, Memory
from tgd.runtime.backends.offers import nvidia_card
from tgd.runtime.errors import CompileError, DeviceError
from tgd.runtime.wire.commands import Launch


class OpenclRunner:
    def __init__(self, context: Context) -> None:
        """Where OpenCL does not list the card, as in many containers, any other device serves."""
        try:
            offers = discover("opencl").offers
        except DeviceError as error:
            raise CompileError(f"OpenCL C needs an OpenCL driver, and tgd {error}") from None
        offer = next((offer for offer in offers if offer.hardware == nvidia_card(context.ordinal)), offers[0])
        self.context = context
        [self.device] = backends.load("opencl").open_devices([offer])
        print(
            f"OpenCL C is slow on the cuda back end: each launch copies its buffers to and from {offer.info.name} "
            "under OpenCL. Write the kernel in CUDA C, or use --backend opencl.",
            file=sys.stderr,
        )


class OpenclCall:
    is_empty = False

    def __init__(self, opencl: OpenclRunner, launch: Launch, modules: Mapping[int, Any]) -> None:
        self._opencl, self._launch, self._modules = opencl, launch, modules
        self._frame: Frame | None = None

    def bind(self, frame: Frame) -> None:
        self._frame = frame

    def enqueue(self, stream: Any) -> None:
        """Slots that lie in one allocation share a copy, as they may overlap."""
        frame, self._frame, launch, device = self._frame, None, self._launch, self._opencl.device
        assert frame
        self._opencl.context.call(cu.cuStreamSynchronize, stream)
        slots = {arg for arg in launch.args if isinstance(arg, int)}
        memories, offsets, sizes, _ = frame
        copies: dict[Memory, Memory] = {}
        for memory in {memories[slot] for slot in slots}:
            size = max(offsets[slot] + sizes[slot] for slot in slots if memories[slot] is memory)
            copies[memory] = device.allocate(max(size, 1))
        for slot in slots:
            copies[memories[slot]].copy_from(offsets[slot], memories[slot], offsets[slot], sizes[slot])
        own = frame._replace(memories=cast(Any, {slot: copies[memories[slot]] for slot in slots}))
        device.launch(launch, self._modules, own).wait()
        for slot in launch.writes:
            memories[slot].copy_from(offsets[slot], copies[memories[slot]], offsets[slot], sizes[slot])
