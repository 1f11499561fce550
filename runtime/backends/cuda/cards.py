"""Lists, tries and opens the cards that the driver shows, which are those of CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tgd.runtime.backends.cuda.device import Device
from tgd.runtime.backends.cuda.driver import EXTRAS, Context, call, cu, nvrtc
from tgd.runtime.backends.interface import Frame, Step
from tgd.runtime.backends.offers import Offer, usable_gpu_memory
from tgd.runtime.devices import CUDA_C, OPENCL_C, DeviceInfo, Target
from tgd.runtime.errors import DeviceError
from tgd.runtime.expr import Apply, Var
from tgd.runtime.items import Symbol
from tgd.runtime.wire.commands import Copy, Launch

ADVICE = f"The cuda back end needs NVIDIA's driver, and the extra for it: {EXTRAS}."
_GROUP = 64
_TEST = """extern "C" __global__ void mirror(int *x, int factor) {
  __shared__ int shared[64];
  int at = blockIdx.x * 64 + threadIdx.x;
  shared[threadIdx.x] = x[at];
  __syncthreads();
  x[at] = factor * shared[63 - threadIdx.x];
}"""


def discover() -> list[Offer]:
    call(cu.cuInit, 0)
    try:
        compiler = "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"cannot load NVRTC: {error}") from None
    version = call(cu.cuDriverGetVersion)
    driver = f"NVIDIA CUDA {version // 1000}.{version % 1000 // 10}, NVRTC {compiler}"
    ordinals = range(call(cu.cuDeviceGetCount))
    return [Offer(_describe(number, driver), f"cuda {number}", {"ordinal": number}) for number in ordinals]


def self_test(offer: Offer) -> Offer:
    """Launches, a graph with new addresses, sizes and scalars, copies of every kind, and times."""
    first, second = open_devices([offer, offer])
    modules, count = {0: first.build(_TEST, CUDA_C)}, Var("count")
    mirror = Launch(0, "mirror", [0, Symbol(count, "int32")], (count,), (_GROUP,), [0], [0])
    steps: list[Step] = [mirror, Copy(1, 0, Apply("*", count, 4))]
    graph, values = first.prepare(steps, modules), np.arange(4 * _GROUP, dtype=np.int32)
    for is_timed, groups in ((True, 4), (False, 2), (False, 0), (False, 3)):
        memories, far = [first.allocate(values.nbytes) for _ in range(2)], second.allocate(values.nbytes)
        for memory in memories:
            memory.store(0, values.data.cast("B"))
        first.set_profiling(is_timed)
        fence = graph.launch(Frame(memories, [0, 0], [values.nbytes] * 2, {"count": (size := groups * _GROUP)}))
        fence.wait()
        far.copy_from(0, memories[1], 0, values.nbytes)
        expected = np.concatenate([size * values[:size].reshape(-1, _GROUP)[:, ::-1].ravel(), values[size:]])
        if far.load(0, values.nbytes) != expected.tobytes():
            raise DeviceError("computed a wrong result")
        if is_timed and None in first.times([fence]).intervals[0]:
            raise DeviceError("did not time its kernels")
    return offer


def open_devices(offers: Sequence[Offer]) -> list[Device]:
    call(cu.cuInit, 0)
    contexts = {offer.details["ordinal"]: Context(offer.details["ordinal"]) for offer in offers}
    for context in contexts.values():
        for other in contexts.values():
            if other is not context and call(cu.cuDeviceCanAccessPeer, context.card, other.card):
                call(cu.cuCtxSetCurrent, context.handle)
                cu.cuCtxEnablePeerAccess(other.handle, 0)  # if it fails, the driver copies through host memory
    return [Device(contexts[offer.details["ordinal"]], offer.info) for offer in offers]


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
        formats=(OPENCL_C, CUDA_C),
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
        native=Target(CUDA_C, f"sm_{capability}", (), lanes=1, registers=255, cache=shared),
    )
