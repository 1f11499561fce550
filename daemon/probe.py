"""The probe process: picks devices and tries each with a real kernel.

A broken driver can abort its process at the first launch, so this is not done in the supervisor. It reports each
device before it tries it, which tells the supervisor whom to blame.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable

import msgspec
import numpy as np

from tgd.daemon.control import Offer, claim_stdout, line
from tgd.daemon.discovery import Found, Request, Trying
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import DeviceError, Error
from tgd.runtime.opencl.device import Binary, Memory, all_devices, open_devices, wait
from tgd.runtime.opencl.replay import Frame, enqueue_step
from tgd.runtime.wire.commands import Launch

# It triples an array, and then tells whether it was compiled for an x86 CPU without AVX-512.
PROBE_SOURCE = """__kernel void probe(__global int *x) {
  x[get_global_id(0)] *= 3;
#if defined(__x86_64__) && !defined(__AVX512F__)
  x[64] = 1;
#endif
}"""
_SAFE_WIDTH = 4  # a vector of doubles then still has under 512 bits

Listed = tuple[int, int, DeviceInfo]


def find(request: Request, announce: Callable[[Trying], None]) -> Found:
    listed = list(all_devices())
    problems: list[str] = []

    def working(candidates: list[Listed]) -> list[Offer]:
        offers = []
        for platform, index, info in candidates:
            label = f"{info.name} ({info.driver})"
            if (platform, index) in request.crashed:
                problems.append(f"{label} crashed at its first kernel, as PoCL does with no `ld`: install binutils")
                continue
            announce(Trying(platform, index))
            try:
                offers.append(_try(platform, index, info))
            except Error as error:
                problems.append(f"{label} {' '.join(str(error).splitlines()[:2])}")
        return offers

    def cpus() -> list[Offer]:
        # One CPU can show up under several platforms. The first that works in full stands for it.
        best: list[Offer] = []
        for platform in sorted({platform for platform, _, _ in listed}):
            offers = working([device for device in listed if device[0] == platform and device[2].kind == "cpu"])
            if len(offers) >= (request.cpu_devices or 1):
                best = offers
                if not offers[0].is_narrowed:
                    break
        # Each of them claims all of the machine's memory.
        return [offer.limited_to(offer.info.memory_total // len(best)) for offer in best]

    offers: dict[tuple[int, int], list[Offer]] = {}

    def add(found: list[Offer], count: int) -> None:
        for offer in found:
            offers[offer.platform, offer.index] = [offer.limited_to(offer.info.memory_total // count)] * count

    for word, count in Counter(request.devices or ([] if request.cpu_devices else ["gpu"])).items():
        picked = [device for number, device in enumerate(listed) if _matches(word, number, device[2])]
        found = cpus() if word == "cpu" else working(picked)
        if not found and request.devices:
            choices = ", ".join(f"{number}: {info.name}" for number, (_, _, info) in enumerate(listed)) or "none"
            return Found([], [f"--devices {word!r} picks no working device (listed here: {choices})", *problems])
        add(found, count)
    if request.cpu_devices or not offers:
        add(cpus(), 1)
    return Found([offer for parts in offers.values() for offer in parts], problems)


def _matches(word: str, number: int, info: DeviceInfo) -> bool:
    if word.isdecimal():
        return int(word) == number
    return word == info.kind if word in ("cpu", "gpu") else word.lower() in info.name.lower()


def _try(platform: int, index: int, info: DeviceInfo) -> Offer:
    # OpenCL lets a driver keep its own copy of host memory, so sharing it is tried rather than assumed.
    for shares_memory in (True, False) if info.kind == "cpu" else (False,):
        [device] = open_devices([(platform, index, shares_memory)])
        values = np.arange(65, dtype=np.int32)
        memory = Memory(device, values.nbytes)
        memory.store(0, values.data.cast("B"))
        launch = Launch(0, "probe", [0], (64,), (1,), [0], [0])
        enqueue_step(device, launch, {0: Binary(device, PROBE_SOURCE)}, Frame([memory], [0], [values.nbytes], {}))
        assert device.last_event is not None
        wait(device.last_event)
        *tripled, lacks_avx512 = np.frombuffer(memory.load(0, values.nbytes), np.int32).tolist()
        if tripled == [3 * number for number in range(64)]:
            # PoCL picks its built-in functions by what the CPU can do, and compiles kernels for the newest CPU that its
            # LLVM knows. Where only the former has AVX-512, they disagree on how a vector of 512 bits is passed.
            if lacks_avx512 == 1 and info.vector_width == 16:
                return Offer(
                    platform, index, msgspec.structs.replace(info, vector_width=_SAFE_WIDTH), shares_memory, True
                )
            return Offer(platform, index, info, shares_memory)
    raise DeviceError("computed a wrong result")


def main() -> None:
    channel = claim_stdout()

    def say(message: Trying | Found) -> None:
        os.write(channel, line(message))

    say(find(msgspec.json.decode(sys.stdin.buffer.read(), type=Request), say))
    os._exit(0)  # drivers are slow to unload


if __name__ == "__main__":
    main()
