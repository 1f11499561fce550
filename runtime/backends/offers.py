"""What passes from the probe to the supervisor and its engines. It imports little, which keeps a supervisor small."""

from __future__ import annotations

from typing import Any, Self

import msgspec
from msgspec import Struct

from tgd.runtime.devices import DeviceInfo


class Offer(Struct, frozen=True):
    """A device as one back end sees it. It passes between processes as JSON."""

    info: DeviceInfo
    hardware: str  # the same under each driver that can run this device
    details: dict[str, Any]  # what the back end needs to open it
    caveat: str = ""  # why another driver would serve better

    def limited_to(self, size: int) -> Self:
        info = msgspec.structs.replace(self.info, memory_total=min(size, self.info.memory_total))
        return msgspec.structs.replace(self, info=info)


def usable_gpu_memory(total: int) -> int:
    """Contexts take some too: a client's engine and the spare have one each."""
    return total - min(total // 8, 1 << 30)


def nvidia_card(number: int) -> str:
    """An Offer's hardware. NVIDIA's driver lists the same cards, those of CUDA_VISIBLE_DEVICES, to CUDA and OpenCL."""
    return f"nvidia {number}"
