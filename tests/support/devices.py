import contextlib
import re

import msgspec

from tgd import Cluster
from tgd.client.kernels.choices import allowed
from tgd.client.lazy.plans import Planner
from tgd.compiler.kernel.pipeline import compile_kernel
from tgd.runtime.devices import OPENCL_C, DeviceInfo

SMALL = DeviceInfo(
    name="small",
    kind="cpu",
    driver="none",
    formats=(OPENCL_C,),
    memory_total=64 << 20,
    max_allocation=32 << 20,
    alignment=128,
    compute_units=2,
    vector_width=8,
    max_work_group=256,
    max_work_items=(256, 256, 64),
    local_memory=32 << 10,
    max_argument_bytes=1024,
    has_float64=False,
)


def as_gpu(info):
    """The same device, with the kind and the limits of a modest GPU."""
    limits = {"max_work_group": 256, "max_work_items": (256, 256, 64), "local_memory": 32 << 10}
    return msgspec.structs.replace(info, kind="gpu", vector_width=1, native=None, **limits)


@contextlib.contextmanager
def compiling_with(device, policy):
    """Has a function of the IR and the device's description compile all of that cluster's kernels."""
    kernel_cache = Planner.of(device)._kernel_cache
    before, kernel_cache._policy = kernel_cache._policy, lambda ast, info: policy(ast, allowed(ast, info))
    Cluster.of(device)._kernel_version += 1
    try:
        yield
    finally:
        kernel_cache._policy = before
        Cluster.of(device)._kernel_version += 1


def gpu_shaped(ast, info):
    return compile_kernel(ast, as_gpu(info))


def source_of(item):
    """That of one kernel, out of its program."""
    return re.search(rf"\w+ void {item.name}\(.*?\n}}", item.program.source, re.DOTALL)[0]


def with_lanes(info, lanes, **changes):
    """The same CPU, with vectors of another width. Its compiler makes up for any that it lacks."""
    if info.native is None:
        return msgspec.structs.replace(info, vector_width=lanes, local_memory=changes.get("cache", info.local_memory))
    features = tuple(name for name in info.native.features if name in ("f16c", "neon"))
    native = msgspec.structs.replace(
        info.native, lanes=lanes, registers=32 if lanes == 16 else 16, features=features, **changes
    )
    return msgspec.structs.replace(info, native=native)
