"""Lists, tries and opens the devices of this machine's OpenCL drivers."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyopencl as cl

from tgd.runtime.backends import host
from tgd.runtime.backends.interface import Frame
from tgd.runtime.backends.offers import Offer, nvidia_card, usable_gpu_memory
from tgd.runtime.backends.opencl.caches import find_folder_for_pocl
from tgd.runtime.backends.opencl.device import PROBE_SOURCE, Device
from tgd.runtime.devices import IMAGE_WIDTH, OPENCL_C, DeviceInfo
from tgd.runtime.errors import DeviceError
from tgd.runtime.wire.commands import Launch

ADVICE = (
    "Install your GPU's OpenCL driver, or PoCL for the CPU: `apt install pocl-opencl-icd` on Debian and Ubuntu, "
    "`dnf install pocl` on Fedora, or `pocl` from conda-forge. PoCL crashes with no `ld`, which is in binutils."
)
_SAFE_WIDTH = 4  # a vector of doubles then still has under 512 bits
_NARROWED = (
    "this build of PoCL does not know the CPU, so kernels use only short vectors, and are slow. "
    "Install a newer one: `apt install pocl-opencl-icd`, `dnf install pocl`, or `pocl` from conda-forge."
)


def discover() -> list[Offer]:
    offers = []
    platforms = _platforms()
    for number, platform in enumerate(platforms):
        if platform in platforms[:number]:
            continue  # the loader was told of this driver twice
        with contextlib.suppress(cl.Error):
            for index, info in enumerate(map(_describe, platform.get_devices())):
                card = nvidia_card(index) if info.compute_capability else f"opencl {number} {index}"
                hardware = "cpu" if info.kind == "cpu" else card
                offers.append(Offer(info, hardware, {"platform": number, "index": index, "shares_memory": False}))
    if not offers and (problem := find_folder_for_pocl()):
        raise DeviceError(f"lists no device, and {problem}")
    return offers


def self_test(offer: Offer) -> Offer:
    # OpenCL lets a driver keep its own copy of host memory, so sharing it is tried rather than assumed.
    for shares_memory in (True, False) if offer.info.kind == "cpu" else (False,):
        offer = msgspec.structs.replace(offer, details=offer.details | {"shares_memory": shares_memory})
        [device] = open_devices([offer])
        values = np.arange(65, dtype=np.int32)
        memory = device.allocate(values.nbytes)
        memory.store(0, values.data.cast("B"))
        launch, frame = Launch(0, "probe", [0], (64,), (1,), [0], [0]), Frame([memory], [0], [values.nbytes], {})
        device.launch(launch, {0: device.build(PROBE_SOURCE, OPENCL_C)}, frame).wait()
        *tripled, lacks_avx512 = np.frombuffer(memory.load(0, values.nbytes), np.int32).tolist()
        if tripled == [3 * number for number in range(64)]:
            # PoCL picks its built-in functions by what the CPU can do, and compiles kernels for the newest CPU that its
            # LLVM knows. Where only the former has AVX-512, they disagree on how a vector of 512 bits is passed.
            if lacks_avx512 == 1 and offer.info.vector_width == 16:
                info = msgspec.structs.replace(offer.info, vector_width=_SAFE_WIDTH)
                return msgspec.structs.replace(offer, info=info, caveat=_NARROWED)
            return offer
    raise DeviceError("computed a wrong result")


def open_devices(offers: Sequence[Offer]) -> list[Device]:
    """With one context for each platform."""
    warnings.simplefilter("ignore", cl.CompilerWarning)
    with _in_background() if all(offer.info.kind == "cpu" for offer in offers) else contextlib.nullcontext():
        platforms, numbers = _platforms(), [offer.details["platform"] for offer in offers]
        handles = [platforms[number].get_devices()[offer.details["index"]] for number, offer in zip(numbers, offers)]
        contexts = {
            platform: cl.Context(list({handle: 0 for handle, number in zip(handles, numbers) if number == platform}))
            for platform in set(numbers)
        }
        return [
            Device(handle, contexts[number], offer.details["shares_memory"])
            for handle, number, offer in zip(handles, numbers, offers)
        ]


def _platforms() -> Sequence[cl.Platform]:
    # PoCL would start a thread for each core of the machine, also for those that this daemon may not use.
    for name in ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"):
        os.environ.setdefault(name, str(host.cores()))
    find_folder_for_pocl()
    try:
        return cl.get_platforms()
    except cl.Error:
        return []


@contextlib.contextmanager
def _in_background() -> Iterator[None]:
    """Threads that start meanwhile get their share of the cores, but don't interrupt the thread that wakes them.

    A CPU driver's would stop the engine at the first kernel that it enqueues, and then run out of work.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _describe(handle: cl.Device) -> DeviceInfo:
    has_images = handle.image_support and handle.image2d_max_width >= IMAGE_WIDTH
    is_nvidia = "cl_nv_device_attribute_query" in handle.extensions
    is_cpu, memory = handle.type & cl.device_type.CPU, handle.global_mem_size
    offered = memory if is_cpu else usable_gpu_memory(memory)
    return DeviceInfo(
        name=handle.name.strip(),
        kind="cpu" if is_cpu else "gpu",
        driver=f"{handle.platform.name.strip()} {handle.driver_version.strip()}",
        formats=(OPENCL_C,),
        memory_total=offered,
        max_allocation=min(handle.max_mem_alloc_size, offered),
        alignment=handle.mem_base_addr_align // 8,
        compute_units=handle.max_compute_units,
        vector_width=handle.native_vector_width_float,
        max_work_group=handle.max_work_group_size,
        max_work_items=tuple(handle.max_work_item_sizes),
        local_memory=handle.local_mem_size,
        max_argument_bytes=handle.max_parameter_size,
        has_float64="cl_khr_fp64" in handle.extensions,
        max_image_rows=handle.image2d_max_height if has_images else 0,
        compute_capability=10 * handle.compute_capability_major_nv + handle.compute_capability_minor_nv
        if is_nvidia
        else 0,
    )
