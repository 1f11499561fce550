"""Describes this machine's CPU, tries it, and opens it as devices."""

from __future__ import annotations

import contextlib
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tgd.runtime.backends import host
from tgd.runtime.backends.cpu import pool, toolchain
from tgd.runtime.backends.cpu.device import Device
from tgd.runtime.backends.cpu.memory import ALIGNMENT
from tgd.runtime.backends.interface import Frame
from tgd.runtime.backends.offers import Offer
from tgd.runtime.devices import NATIVE_C, OPENCL_C, DeviceInfo, Target
from tgd.runtime.errors import DeviceError
from tgd.runtime.wire.commands import Launch

ADVICE = "The cpu back end needs only tgd's own dependencies: install tgd again."
_FEATURES = {  # each with the macros that clang defines for it
    "avx2": ("__AVX2__", "__FMA__"),
    "avx512": ("__AVX512BW__", "__AVX512DQ__", "__AVX512VL__"),
    "avx512vnni": ("__AVX512VNNI__", "__AVX512VL__"),
    "avxvnni": ("__AVXVNNI__",),
    "f16c": ("__F16C__",),
    "neon": ("__ARM_NEON", "__aarch64__"),
    "dotprod": ("__ARM_FEATURE_DOTPROD",),
}
_USUAL_CACHE, _MAX_CACHE = 512 << 10, 2 << 20
_RESERVED = 2 << 30  # bytes of memory, or a quarter if that is less, for all else on the machine
_TEST_GROUPS = 64
_TEST = """
static void run(const long *values, const long *places, long x, long y, long z) {
  typedef float lanes __attribute__((ext_vector_type(16)));
  ((lanes *)values[places[0]])[x] *= 3;
}
const struct { void *run; long work; const char *signature; } kernel_triple = {run, 1 << 20, "*"};
"""


def target_of(macros: Mapping[str, str], cache: int) -> Target:
    features = tuple(name for name, needed in _FEATURES.items() if all(macro in macros for macro in needed))
    architecture = next((name for name in ("x86_64", "aarch64") if f"__{name}__" in macros), "")
    lanes = 16 if "avx512" in features else 8 if "__AVX__" in macros else 4
    registers = 32 if "avx512" in features or "neon" in features else 16
    return Target(NATIVE_C, architecture, features, lanes, registers, cache)


def discover() -> list[Offer]:
    macros, memory = toolchain.macros(), host.memory()
    target = target_of(macros, min(_l2_cache(), _MAX_CACHE))
    offered = memory - min(memory // 4, _RESERVED)
    info = DeviceInfo(
        name=_name(),
        kind="cpu",
        driver=f"tgd's CPU back end, clang {macros['__clang_major__'].strip()}",
        formats=(OPENCL_C, NATIVE_C),
        memory_total=offered,
        max_allocation=offered,
        alignment=ALIGNMENT,
        compute_units=host.cores(),
        # These are what any PoCL allows. One that is older than the CPU gets vectors of 512 bits wrong.
        vector_width=4 if target.lanes == 16 else target.lanes,
        max_work_group=4096,
        max_work_items=(4096, 4096, 4096),
        local_memory=target.cache,
        max_argument_bytes=1024,
        has_float64=True,
        backend="cpu",
        native=target,
    )
    return [Offer(info, "cpu", {"identity": toolchain.identity_of(macros)})]


def self_test(offer: Offer) -> Offer:
    [device] = open_devices([offer])
    values = np.arange(16 * _TEST_GROUPS, dtype=np.float32)
    memory = device.allocate(values.nbytes)
    memory.store(0, values.data.cast("B"))
    launch = Launch(0, "triple", [0], (_TEST_GROUPS,), (1,), [0], [0])
    device.launch(launch, {0: device.build(_TEST, NATIVE_C)}, Frame([memory], [0], [values.nbytes], {})).wait()
    if memory.load(0, values.nbytes) != (3 * values).tobytes():
        raise DeviceError("computed a wrong result")
    return offer


def open_devices(offers: Sequence[Offer]) -> list[Device]:
    tools = toolchain.Toolchain(offers[0].details["identity"])
    library = tools.load(pool.SOURCE)
    return [Device(tools, pool.ThreadPool(library, offer.info.compute_units)) for offer in offers]


def _name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return f"{platform.machine()} CPU"


def _l2_cache() -> int:
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) << 10 or _USUAL_CACHE
    return _USUAL_CACHE
