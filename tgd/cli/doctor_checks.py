"""What `tgd doctor` checks. Each finding that is not ok says how to fix it."""

from __future__ import annotations

import ctypes.util
import itertools
import shlex
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

import tgd
from tgd.cli.progress import Bars
from tgd.client.cluster.hosts import Host
from tgd.daemon import running
from tgd.daemon.options import ENGINE_OFFSETS
from tgd.runtime import backends, settings
from tgd.runtime.address import DEFAULT_PORT, Address
from tgd.runtime.backends.discovery import discover
from tgd.runtime.devices import format_bytes
from tgd.runtime.keys.invitations import Invitations
from tgd.runtime.wire import sockets

Verdict = Literal["ok", "note", "FAIL"]
_SAMPLE = 4 << 20


class Finding(NamedTuple):
    verdict: Verdict
    text: str


def this_machine(is_host: bool) -> Iterator[Finding]:
    bad: Verdict = "FAIL" if is_host else "note"
    drivers: list[str] = []
    try:
        with Bars() as bars:
            bars.report("trying this machine's devices")
            found = discover(backends.check_name(settings.backend()))
    except tgd.Error as error:
        yield Finding(bad, f"this machine {error}")
    else:
        drivers = [*(offer.info.driver for offer in found.offers), *found.problems]
        for offer in found.offers:
            info = offer.info
            text = f"device here: {info.name}, {format_bytes(info.memory_total)} ({info.driver})"
            yield Finding("note", f"{text}: {offer.caveat}") if offer.caveat else Finding("ok", text)
        yield from (Finding("note", f"not offered: {problem}") for problem in found.problems)
    if linker := shutil.which("ld"):
        yield Finding("ok", f"linker: {linker}")
    else:
        yield Finding("note", "no `ld` is on the PATH, and PoCL needs it to run OpenCL C on the CPU: install binutils")
    if not any("NVIDIA" in driver for driver in drivers):  # the loader has other ways than its folder to find it
        yield from _nvidia()
    yield _port()
    yield from _keys()


def cluster(names: Sequence[str], timeout: float) -> Iterator[Finding]:
    working: dict[Address, str] = {}
    for done, name in enumerate(names):
        findings: list[Finding] = []
        try:
            with Bars() as bars:
                bars.report(f"checking {(host := Host.parse(name)).name}", done, len(names))
                with tgd.connect(name, timeout=timeout) as alone:
                    findings += _host(alone)
            working.setdefault(host.address, name)
        except (tgd.Error, ValueError) as error:
            findings.append(Finding("FAIL", str(error)))
        yield from findings
    if len(working) > 1:
        with tgd.connect(*working.values(), timeout=timeout) as together:
            devices = {device.host: device for device in together.devices}.values()
            for done, (first, second) in enumerate(pairs := list(itertools.combinations(devices, 2))):
                with Bars() as bars:
                    bars.report(f"checking the path from {first.host} to {second.host}", done, len(pairs))
                    finding = _path(first, second)
                yield finding


def _nvidia() -> Iterator[Finding]:
    if sys.platform == "linux" and (library := ctypes.util.find_library("nvidia-opencl")):
        vendors = Path("/etc/OpenCL/vendors")
        if not any(b"nvidia" in path.read_bytes() for path in vendors.glob("*.icd")):
            command = f"mkdir -p {vendors} && echo {library} > {vendors}/nvidia.icd"
            yield Finding("note", f"NVIDIA's OpenCL driver is here, but {vendors} does not name it. As root: {command}")


def _port() -> Finding:
    if daemons := running.find():
        return Finding("ok", f"this user's daemon is running at {', '.join(daemon.address for daemon in daemons)}")
    try:
        socket.create_server(("", DEFAULT_PORT)).close()
    except OSError as error:
        if sockets.mechanism_at(Address("127.0.0.1", DEFAULT_PORT), 1.0):
            return Finding("ok", f"port {DEFAULT_PORT} has a daemon on it")
        return Finding(
            "note", f"port {DEFAULT_PORT} cannot be had ({error.strerror}): give `tgd serve` another --listen"
        )
    return Finding("ok", f"port {DEFAULT_PORT} is free")


def _keys() -> Iterator[Finding]:
    home, invitations = settings.home(), Invitations(settings.home())
    for path in (*home.glob(invitations.key_path.name), *home.glob("aliases/*.json")):
        if path.stat().st_mode & 0o077:
            yield Finding("FAIL", f"others can read the secret in {path}: chmod 600 {shlex.quote(str(path))}")
    if invitations.key_path.exists():
        try:
            invitations.host_secret()
        except tgd.Error as error:
            yield Finding("FAIL", str(error))
    for name in invitations.names():
        if invitations.key_of(name) is None:
            yield Finding("FAIL", f"the invitation of {name} is damaged: revoke it, and invite them again")
    if names := invitations.names():
        yield Finding("ok", f"invited here: {', '.join(names)}")


def _host(alone: tgd.Cluster) -> Iterator[Finding]:
    for device in alone.devices:
        numbers = np.arange(64, dtype=np.int32)
        tensor = tgd.Tensor(numbers, device)
        if np.array_equal((tensor * tensor).numpy(), numbers * numbers):
            yield Finding("ok", f"{device} ({device.name}) runs kernels")
        else:
            yield Finding("FAIL", f"{device} ({device.name}) computes wrong results: update its driver")
    trips = []
    for _ in range(10):
        start = time.perf_counter()
        alone.synchronize()
        trips.append(time.perf_counter() - start)
    text = f"{device.host} answers in {1000 * min(trips):.2f} ms"
    if device._connection.channel.is_relayed:
        ports = f"the ports from {ENGINE_OFFSETS[0]} to {ENGINE_OFFSETS[-1]} above the daemon's"
        yield Finding("note", f"{text}, but through its relay, which is slower: open or forward {ports}")
    else:
        yield Finding("ok", text)


def _path(first: tgd.Device, second: tgd.Device) -> Finding:
    cluster, data = tgd.Cluster.of(first), np.random.default_rng().bytes(_SAMPLE)
    try:
        start, far, end = first.alloc(_SAMPLE), second.alloc(_SAMPLE), first.alloc(_SAMPLE)
        start.write(data)
        graph = cluster.capture([tgd.ExecItem.copy(far, start), tgd.ExecItem.copy(end, far)])
        for _ in range(2):  # the first time, the engines still have to connect
            began = time.perf_counter()
            graph.replay()
            end.view(0, 1).read()
        rate = format_bytes(int(2 * _SAMPLE / (time.perf_counter() - began)))
        if end.read() != data:
            return Finding("FAIL", f"data between {first.host} and {second.host} is damaged: test their memory")
    except tgd.Error as error:
        return Finding("FAIL", str(error))
    return Finding("ok", f"{first.host} and {second.host} exchange {rate}/s")
