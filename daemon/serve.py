"""Starts a daemon: claims its address, finds its devices, and supervises until it is told to stop."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tgd.daemon.children import EngineProcess
from tgd.daemon.discovery import NARROWED, discover, driver_environment
from tgd.daemon.supervisor import Supervisor
from tgd.runtime import settings
from tgd.runtime.address import Address
from tgd.runtime.devices import format_bytes
from tgd.runtime.wire import sockets

log = logging.getLogger("tgd")
_MAX_SOCKET_PATH = 95  # macOS allows 103 bytes, and an engine's socket adds its process id


@dataclass(frozen=True)
class Options:
    listen: str | None = None
    advertise: str | None = None
    insecure: bool = False
    devices: tuple[str, ...] = ()
    cpu_devices: int = 0
    memory_limit: int | None = None
    lease: float = 3600.0
    owner: int | None = None  # of a private daemon: the parent process, which it must not outlive


def serve(options: Options) -> None:
    address = Address.parse(options.listen) if options.listen else Address(str(settings.home() / "daemon.sock"), None)
    if address.port is not None and not options.insecure:
        raise ValueError(
            f"whoever can reach {address} could run code as this user, since tgd has no invitations yet.\n"
            "Pass --insecure if the network is trusted."
        )
    if options.advertise is not None and None in (address.port, Address.parse(options.advertise).port):
        raise ValueError("--advertise takes HOST or HOST:PORT, and goes with a --listen of HOST:PORT")
    stop = threading.Event()
    for request in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if request != signal.SIGHUP or signal.getsignal(request) != signal.SIG_IGN:  # as under nohup
            signal.signal(request, lambda *_: stop.set())

    def should_stop() -> bool:
        return stop.is_set() or options.owner not in (None, os.getppid())

    spawn = partial(EngineProcess, driver_environment(options.cpu_devices))
    with _listening(address, is_private=options.owner is not None) as (socket, address):
        first_engine = spawn()  # it imports while the probe runs
        try:
            found = discover(options.devices, options.cpu_devices)
        except BaseException:
            first_engine.stop()
            raise
        for problem in found.problems:
            log.warning("not offered: %s", problem)
        offers = [offer.limited_to(options.memory_limit or offer.info.memory_total) for offer in found.offers]
        for number, offer in enumerate(offers):
            info = offer.info
            log.info("device %d: %s, %s (%s)", number, info.name, format_bytes(info.memory_total), info.driver)
            if offer.is_narrowed:
                log.warning("device %d: %s", number, NARROWED)
        if address.port is not None:
            log.warning("insecure: whoever can reach this address can run code as this user")
        print(f"listening on {address}", flush=True)
        advertised = options.advertise and str(Address.parse(options.advertise, address.port))
        supervisor = Supervisor(socket, address, advertised, offers, spawn, options.lease, options.owner is None)
        supervisor.run(first_engine, should_stop)


@contextlib.contextmanager
def _listening(address: Address, is_private: bool) -> Iterator[tuple[sockets.Socket, Address]]:
    with contextlib.ExitStack() as stack:
        if address.port is None:
            stack.enter_context(_claim_path(Path(address.location), is_private))
        try:
            socket, address = sockets.listen(address)
        except OSError as error:
            raise OSError(f"cannot listen on {address}: {error.strerror}") from None
        stack.callback(socket.close, 200)  # time for the last word to each client
        yield socket, address


@contextlib.contextmanager
def _claim_path(path: Path, is_private: bool) -> Iterator[None]:
    """ZeroMQ would silently take the path from a running daemon, or delete a file that is there."""
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise ValueError(f"{path} is too long for a socket ({_MAX_SOCKET_PATH} bytes at most): pass another --listen")
    if path.exists() and not path.is_socket():
        raise ValueError(f"cannot listen on {path}: it exists, and is not a socket")
    os.umask(0o077)  # engines inherit it, so only this user can open any of the sockets
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f"{path.name}.lock")
    with lock_path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another daemon is listening on {path}") from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            lock_path.unlink(missing_ok=True)
            if is_private:
                with contextlib.suppress(OSError):  # the last daemon out removes the folder, as its owner may be dead
                    path.parent.rmdir()
