"""Finds the devices that a daemon will offer, by way of the probe process."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from tgd.daemon.control import Offer, python_command
from tgd.runtime.errors import DeviceError

_PROBE_SECONDS = 120
# A CPU's kernels stream faster from huge pages. NumPy asks for them from 4 MiB up, and this for all smaller buffers.
_HUGE_PAGES = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={4 << 20}:glibc.malloc.trim_threshold={64 << 20}"
_ADVICE = (
    "Install your GPU's OpenCL driver, or PoCL for the CPU: `apt install pocl-opencl-icd` on Debian and Ubuntu, "
    "`dnf install pocl` on Fedora, or `pocl` from conda-forge."
)
NARROWED = (
    "this build of PoCL does not know the CPU, so kernels use only short vectors, and are slow. "
    "Install a newer one: `apt install pocl-opencl-icd`, `dnf install pocl`, or `pocl` from conda-forge."
)


class Request(Struct, frozen=True):
    devices: list[str]  # each a position in the drivers' list, a part of a name, "gpu" or "cpu"
    cpu_devices: int
    crashed: list[tuple[int, int]]


class Trying(Struct, frozen=True, tag=True):
    platform: int
    index: int


class Found(Struct, frozen=True, tag=True):
    offers: list[Offer]
    problems: list[str]


def driver_environment(cpu_devices: int) -> dict[str, str]:
    """The environment of the probe and the engines."""
    cores = str(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    # PoCL would start a thread for each core of the machine, also for those that this daemon may not use.
    environment = {"POCL_MAX_PTHREAD_COUNT": cores, "POCL_CPU_MAX_CU_COUNT": cores, **os.environ}
    environment["OPENBLAS_NUM_THREADS"] = "1"
    environment.setdefault("GLIBC_TUNABLES", _HUGE_PAGES)
    if cpu_devices:
        environment["POCL_DEVICES"] = " ".join(["pthread"] * cpu_devices)
    return environment


def discover(devices: Sequence[str], cpu_devices: int) -> Found:
    """Every working GPU, or those that `devices` picks; the CPU if asked for, or if there is nothing else."""
    request = Request(list(devices), cpu_devices, [])
    while True:
        last, complaint = _probe(request)
        if isinstance(last, Trying):
            request.crashed.append((last.platform, last.index))
        elif last is None:
            raise DeviceError(f"the OpenCL drivers could not be loaded: {complaint}\n{_ADVICE}")
        elif not last.offers:
            needs_driver = not (devices or request.crashed)
            reason = "; ".join(last.problems) or "no OpenCL driver lists a device"
            raise DeviceError(f"found no working OpenCL device: {reason}.\n{_ADVICE if needs_driver else ''}".strip())
        else:
            return last


def _probe(request: Request) -> tuple[Trying | Found | None, str]:
    """The probe's last message, and its last line on standard error."""
    try:
        done = subprocess.run(
            python_command("tgd.daemon.probe"),
            input=msgspec.json.encode(request),
            capture_output=True,
            env=driver_environment(request.cpu_devices),
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(
            f"an OpenCL driver did not answer in {_PROBE_SECONDS} s; pick others with --devices"
        ) from None
    lines, complaints = done.stdout.splitlines(), done.stderr.decode(errors="replace").splitlines()
    last: Trying | Found | None = msgspec.json.Decoder(Trying | Found).decode(lines[-1]) if lines else None
    return last, complaints[-1] if complaints else f"exit status {done.returncode}"
