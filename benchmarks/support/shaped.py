"""A client and its hosts on a network with a real link's rate and delay. It takes root, and iproute2.

Each is in a network namespace of its own, whose only way out is a port of switch.py. The benchmark's own thread is the
client. The namespaces have no names, so they end with the processes in them.
"""

import contextlib
import ctypes
import functools
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tgd
from benchmarks.support import switch
from benchmarks.support.harness import SPARE_SECONDS, Result, daemons

CORES = sorted(os.sched_getaffinity(0))
_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_OWN = "/proc/thread-self/ns/net"


class Shape(NamedTuple):
    title: str
    bits: float  # a second, each way
    delay: float  # seconds, one way


GIGABIT, SLOW = Shape("1 Gbit/s", 1e9, 0.3e-3), Shape("100 Mbit/s", 1e8, 5e-3)
SHAPES = GIGABIT, SLOW


class Bare(NamedTuple):
    """What a TCP socket gets, from the client to a host."""

    delay: float  # half of a round trip
    rate: float  # bytes a second


class Network:
    def __init__(self, shape: Shape, namespaces: dict[str, int]) -> None:
        self.shape, self._namespaces = shape, namespaces
        self.hosts = list(namespaces)[1:]  # their addresses

    @contextlib.contextmanager
    def on(self, host: str, cores: Set[int] | None = None) -> Iterator[None]:
        """Sockets and processes that this thread makes meanwhile are that host's, and have only those cores."""
        with _inside(self._namespaces[host]):
            os.sched_setaffinity(0, cores or CORES)
            try:
                yield
            finally:
                os.sched_setaffinity(0, CORES)

    @contextlib.contextmanager
    def cluster(self, cores: Sequence[Set[int] | None], flags: Sequence[str] = ()) -> Iterator[tgd.Cluster]:
        """Encrypted daemons on the first hosts, each with its cores, or with all of them."""
        with contextlib.ExitStack() as stack:
            addresses: list[str] = []
            for host, own in zip(self.hosts, cores):
                with self.on(host, own):
                    addresses += stack.enter_context(daemons(1, flags=("--listen", f"{host}:0", *flags)))
            cluster = stack.enter_context(tgd.connect(*(f"{address}#0" for address in addresses), timeout=60))
            time.sleep(SPARE_SECONDS)
            yield cluster

    @functools.cached_property
    def bare(self) -> Bare:
        with self.on(self.hosts[0]):
            listener = socket.create_server((self.hosts[0], 0))
        trips, size = 50, int(self.shape.bits / 8)

        def answer() -> None:
            with listener.accept()[0] as far:
                far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for count in (*[1] * trips, size, size, size):
                    far.recv(count, socket.MSG_WAITALL)
                    far.send(b"!")

        def timed(data: bytes) -> float:
            start = time.perf_counter()
            near.sendall(data)
            near.recv(1)
            return time.perf_counter() - start

        with listener, ThreadPoolExecutor() as threads, socket.create_connection(listener.getsockname(), 30) as near:
            threads.submit(answer)
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            trip = statistics.median(timed(b"?") for _ in range(trips))
            return Bare(trip / 2, size / (statistics.median(map(timed, [bytes(size)] * 3)) - trip))

    def describe(self) -> Result:
        work = f"a bare socket on the link of {self.shape.title} and {self.shape.delay * 1e3:g} ms"
        return Result(work, "", f"{megabits(self.bare.rate)}, {self.bare.delay * 1e3:.2f} ms each way", "", "", True)


def megabits(rate: float) -> str:
    return f"{rate * 8 / 1e6:,.0f} Mbit/s"


@contextlib.contextmanager
def shaped(shape: Shape, hosts: int) -> Iterator[Network]:
    """Nothing else can be reached meanwhile, so download models first."""
    with contextlib.ExitStack() as stack:
        namespaces = {"10.77.0.1": _client_namespace()}
        for number in range(hosts):
            namespaces[f"10.77.0.{2 + number}"] = namespace = _new_namespace()
            stack.callback(os.close, namespace)
        ports = {address: _plug_in(namespace, address) for address, namespace in namespaces.items()}
        for port in ports.values():
            stack.callback(os.close, port)
        stack.enter_context(_inside(_client_namespace()))
        command = [sys.executable, "-P", switch.__file__, str(shape.bits / 8), str(shape.delay)]
        command += (f"{address}={port}" for address, port in ports.items())
        stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=list(ports.values())))
        yield Network(shape, namespaces)


@functools.cache
def _client_namespace() -> int:
    """One for the whole process, since ZeroMQ dials from a thread that stays where it was started."""
    if any(name.read_text().startswith("ZMQ") for name in Path("/proc/self/task").glob("*/comm")):
        raise SystemExit("a shaped network has to be made before this process connects to any daemon")
    return _new_namespace()


def _new_namespace() -> int:
    with _inside(None):
        _call("unshare", _NEW_NETWORK)
        return os.open(_OWN, os.O_RDONLY)


def _plug_in(namespace: int, address: str) -> int:
    with _inside(namespace):
        port = switch.open_port()
        commands = f"link set lo up\naddress add {address}/24 dev {switch.DEVICE}\nlink set {switch.DEVICE} up\n"
        subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    return port


@contextlib.contextmanager
def _inside(namespace: int | None) -> Iterator[None]:
    """This thread goes there, if anywhere, and comes back to where it was."""
    with open(_OWN) as before:
        if namespace is not None:
            _call("setns", namespace, _NEW_NETWORK)
        try:
            yield
        finally:
            if not os.path.samestat(os.fstat(before.fileno()), os.stat(_OWN)):
                _call("setns", before.fileno(), _NEW_NETWORK)


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise SystemExit(f"a shaped network takes root: {name} failed with {os.strerror(ctypes.get_errno())!r}")
