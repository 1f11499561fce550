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
    crashed: dict[str, str]  # the attempts that ended earlier probes, with the last line that each printed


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
        last, error = _probe(request)
        if isinstance(last, Found) and last.offers:
            return last
        if isinstance(last, Found):
            wanted = "device" if backend == "auto" else f"device for the {backend} back end"
            raise DeviceError("\n".join([f"found no working {wanted}: {'; '.join(last.problems)}.", *last.advice]))
        if last is None or last.attempt in request.crashed:
            raise DeviceError(f"the search for devices failed: {error}")
        request.crashed[last.attempt] = error


def _probe(request: Request) -> tuple[Trying | Found | None, str]:
    """The probe's last message, and its last line on standard error."""
    command, pipe = python_command("tgd.runtime.backends.probe"), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=engine_environment()) as probe:
        try:
            output, errors = probe.communicate(msgspec.json.encode(request), _PROBE_SECONDS)
        except subprocess.TimeoutExpired as expired:
            probe.kill()
            output, errors = expired.output or b"", f"it did not answer in {_PROBE_SECONDS} s".encode()
    lines, error_lines = output.splitlines(), errors.decode(errors="replace").splitlines()
    last: Trying | Found | None = msgspec.json.Decoder(Trying | Found).decode(lines[-1]) if lines else None
    return last, error_lines[-1] if error_lines else f"exit status {probe.returncode}"
