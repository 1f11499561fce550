"""Finds the devices that a daemon will offer, by way of the probe process."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from tgd.runtime.backends.offers import Offer
from tgd.runtime.errors import DeviceError
from tgd.runtime.processes import engine_environment, python_command

_PROBE_SECONDS = 120


class Request(Struct, frozen=True):
    backend: str  # or "auto"
    devices: list[str]  # each a position in the drivers' list, a part of a name, "gpu" or "cpu"
    cpu_devices: int
    crashed: dict[str, str]  # the attempts that ended earlier probes, with their last words


class Trying(Struct, frozen=True, tag=True):
    attempt: str


class Found(Struct, frozen=True, tag=True):
    offers: list[Offer]
    problems: list[str]
    advice: list[str] = []


def discover(backend: str, devices: Sequence[str] = (), cpu_devices: int = 0) -> Found:
    """Every working GPU, or those that `devices` picks; the CPU if asked for, or if there is nothing else."""
    request = Request(backend, list(devices), cpu_devices, {})
    while True:
        last, complaint = _probe(request)
        if isinstance(last, Found) and last.offers:
            return last
        if isinstance(last, Found):
            wanted = "device" if backend == "auto" else f"device for the {backend} back end"
            raise DeviceError("\n".join([f"found no working {wanted}: {'; '.join(last.problems)}.", *last.advice]))
        if last is None or last.attempt in request.crashed:
            raise DeviceError(f"the search for devices failed: {complaint}")
        request.crashed[last.attempt] = complaint


def _probe(request: Request) -> tuple[Trying | Found | None, str]:
    """The probe's last message, and its last line on standard error."""
    try:
        done = subprocess.run(
            python_command("tgd.runtime.backends.probe"),
            input=msgspec.json.encode(request),
            capture_output=True,
            env=engine_environment(),
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(
            f"a driver did not answer in {_PROBE_SECONDS} s; pick others with --devices or --backend"
        ) from None
    lines, complaints = done.stdout.splitlines(), done.stderr.decode(errors="replace").splitlines()
    last: Trying | Found | None = msgspec.json.Decoder(Trying | Found).decode(lines[-1]) if lines else None
    return last, complaints[-1] if complaints else f"exit status {done.returncode}"
