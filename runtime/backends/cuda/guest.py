"""OpenCL C on a CUDA device. It runs through an OpenCL driver on copies of its buffers, while the engine waits."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, cast

from tgd.runtime import backends
from tgd.runtime.backends.discovery import discover
from tgd.runtime.backends.interface import Frame, Memory
from tgd.runtime.errors import CompileError, DeviceError
from tgd.runtime.wire.commands import Launch


class Guest:
    def __init__(self, card: str) -> None:
        """Where OpenCL does not list the card, as in many containers, any other device serves."""
        try:
            offers = discover("opencl").offers
        except DeviceError as error:
            raise CompileError(f"OpenCL C needs an OpenCL driver, and tgd {error}") from None
        offer = next((offer for offer in offers if offer.info.name == card), offers[0])
        [self.device] = backends.load("opencl").open_devices([offer])
        print(
            f"OpenCL C is slow on the cuda back end: each launch copies its buffers to and from {offer.info.name} "
            "under OpenCL. Write the kernel in CUDA C, or use --backend opencl.",
            file=sys.stderr,
        )

    def run(self, launch: Launch, modules: Mapping[int, Any], frame: Frame) -> None:
        """Slots that lie in one allocation share a copy, as they may overlap."""
        slots = {arg for arg in launch.args if isinstance(arg, int)}
        memories, offsets, sizes, _ = frame
        copies: dict[Memory, Memory] = {}
        for memory in {memories[slot] for slot in slots}:
            size = max(offsets[slot] + sizes[slot] for slot in slots if memories[slot] is memory)
            copies[memory] = self.device.allocate(max(size, 1))
        for slot in slots:
            copies[memories[slot]].copy_from(offsets[slot], memories[slot], offsets[slot], sizes[slot])
        own = frame._replace(memories=cast(Any, {slot: copies[memories[slot]] for slot in slots}))
        self.device.launch(launch, modules, own).wait()
        for slot in launch.writes:
            memories[slot].copy_from(offsets[slot], copies[memories[slot]], offsets[slot], sizes[slot])
