"""Lists and opens the cards that the driver shows, which are those of CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Sequence

from tgd.runtime.backends.cuda.device import Device
from tgd.runtime.backends.cuda.driver import Context, call, cu, nvrtc
from tgd.runtime.backends.cuda.extras import EXTRAS
from tgd.runtime.backends.offers import Offer, nvidia_card, usable_gpu_memory
from tgd.runtime.devices import CUDA_C, MATMULS, OPENCL_C, DeviceInfo, Target
from tgd.runtime.errors import DeviceError

# The compute capability that each needs.
_FEATURES = {"shuffle": 50, "dp4a": 61, "float32 matmul": 50, "float16 matmul": 70, "bfloat16 matmul": 80}


def discover() -> list[Offer]:
    call(cu.cuInit, 0)
    try:
        compiler = "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    except (RuntimeError, OSError):
        raise DeviceError(f"cannot load NVRTC: {EXTRAS}") from None
    version = call(cu.cuDriverGetVersion)
    driver = f"NVIDIA CUDA {version // 1000}.{version % 1000 // 10}, NVRTC {compiler}"
    ordinals = range(call(cu.cuDeviceGetCount))
    return [Offer(_describe(number, driver), nvidia_card(number), {"ordinal": number}) for number in ordinals]


def open_devices(offers: Sequence[Offer]) -> list[Device]:
    call(cu.cuInit, 0)
    contexts = {offer.details["ordinal"]: Context(offer.details["ordinal"]) for offer in offers}
    devices = [Device(contexts[offer.details["ordinal"]], offer.info) for offer in offers]
    for first, second in itertools.combinations({device.context: device for device in devices}.values(), 2):
        _connect(first, second)
    return devices


def _connect(first: Device, second: Device) -> None:
    """Lets two cards copy straight to each other. Some hosts allow that, and then deliver other bytes."""
    ways = (first, second), (second, first)
    if not all(call(cu.cuDeviceCanAccessPeer, here.context.card, there.context.card) for here, there in ways):
        return
    with contextlib.suppress(DeviceError):  # there is a limit to a card's peers
        for here, there in ways:
            here.context.call(cu.cuCtxEnablePeerAccess, there.context.handle, 0)
    if not all(_copies_correctly(*way) for way in ways):
        print("two cards garble copies to each other, so those go through the host's memory", file=sys.stderr)
        for here, there in ways:
            with contextlib.suppress(DeviceError):
                here.context.call(cu.cuCtxDisablePeerAccess, there.context.handle)


def _copies_correctly(source: Device, target: Device) -> bool:
    data = os.urandom(1 << 16)
    (near := source.allocate(len(data))).store(0, memoryview(data))
    (far := target.allocate(len(data))).copy_from(0, near, 0, len(data))
    return far.load(0, len(data)) == data


def features_of(capability: int) -> tuple[str, ...]:
    return tuple(name for name, least in _FEATURES.items() if capability >= least)


def _describe(ordinal: int, driver: str) -> DeviceInfo:
    card = call(cu.cuDeviceGet, ordinal)

    def limit(name: str) -> int:
        return int(call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), card))

    capability = 10 * limit("COMPUTE_CAPABILITY_MAJOR") + limit("COMPUTE_CAPABILITY_MINOR")
    memory, shared = usable_gpu_memory(call(cu.cuDeviceTotalMem, card)), limit("MAX_SHARED_MEMORY_PER_BLOCK")
    return DeviceInfo(
        name=call(cu.cuDeviceGetName, 256, card).partition(b"\0")[0].decode().strip(),
        kind="gpu",
        driver=driver,
        formats=(OPENCL_C, CUDA_C, MATMULS),
        memory_total=memory,
        max_allocation=memory,
        alignment=256,
        compute_units=limit("MULTIPROCESSOR_COUNT"),
        vector_width=1,
        max_work_group=limit("MAX_THREADS_PER_BLOCK"),
        max_work_items=tuple(limit(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"),
        local_memory=shared,
        max_argument_bytes=4096,
        has_float64=True,
        compute_capability=capability,
        backend="cuda",
        native=Target(CUDA_C, f"sm_{capability}", features_of(capability), lanes=1, registers=255, cache=shared),
    )
