"""Starts a daemon: claims its address, finds its devices, and supervises until it is told to stop."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket as net
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import zmq

from tgd.daemon import running
from tgd.daemon.control import Setup
from tgd.daemon.options import Options
from tgd.daemon.supervisor.engine_pool import EnginePool
from tgd.daemon.supervisor.engine_process import EngineProcess
from tgd.daemon.supervisor.event_loop import EventLoop
from tgd.daemon.supervisor.memory_accounts import MemoryAccounts
from tgd.daemon.supervisor.server import HostSetup, Supervisor
from tgd.daemon.weight_cache import WeightCache
from tgd.runtime import settings
from tgd.runtime.address import Address
from tgd.runtime.backends.discovery import discover
from tgd.runtime.backends.offers import Offer
from tgd.runtime.devices import format_bytes
from tgd.runtime.files.atomic import make_private
from tgd.runtime.keys.invitations import Invitations
from tgd.runtime.wire import sockets

log = logging.getLogger("tgd")
_MAX_SOCKET_PATH = 95  # macOS allows 103 bytes, and an engine's socket adds its process id


def serve(options: Options) -> None:
    address = Address.parse(options.listen) if options.listen else settings.own_daemon()
    if options.advertise is not None and None in (address.port, Address.parse(options.advertise).port):
        raise ValueError("--advertise takes HOST or HOST:PORT, and goes with a --listen of HOST:PORT")
    folders = list(map(_allowed_folder, options.folders))
    invitations = Invitations(settings.home())
    authenticator = (
        None if address.port is None or options.insecure else sockets.Authenticator(invitations.host_secret())
    )
    signals = _Signals(is_private=options.owner is not None)
    _raise_descriptor_limit()
    with contextlib.ExitStack() as stack:
        socket, address = stack.enter_context(_listening(address, authenticator, is_private=options.owner is not None))
        first_engine = EngineProcess()  # it imports while the probe runs
        stack.callback(first_engine.reap)
        offers = _offers(options)
        shares = [offer.limited_to(options.client_memory or offer.info.memory_total) for offer in offers]
        # By number, so that no name is looked up again.
        bound = Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        setup = Setup(
            str(bound),
            authenticator.secret if authenticator else None,
            shares,
            str(settings.cache()),
            options.cache_size,
            folders,
            str(settings.cache() / "hub") if options.allows_hub else None,
        )
        loop, devices = EventLoop(), [offer.info for offer in offers]
        engines = EnginePool(
            loop,
            MemoryAccounts([info.memory_total for info in devices], options.client_memory),
            first_engine.set_up(setup),
            lambda: EngineProcess().set_up(setup),
            keeps_spare=options.owner is None,
        )
        stack.callback(engines.close)
        cache = WeightCache(settings.cache(), options.cache_size)
        known = {"takes_guard": True, "takes_collectives": True, "takes_keep": True}
        reads_files = bool(folders) or options.allows_hub
        offered = [msgspec.structs.replace(share.info, **known, reads_files=reads_files) for share in shares]
        host = HostSetup(options, socket, bound, authenticator, invitations, devices, offered, cache)
        supervisor = Supervisor(host, loop, engines)
        if options.metrics is not None:
            _publish_metrics(options.metrics, supervisor)
        if authenticator and address.port:
            public = _public_address(address, options.advertise)
            stack.enter_context(running.announced(address.port, public, str(bound.from_within())))
            if not invitations.names():
                log.info("nobody is invited yet: run `tgd invite NAME`")
        elif address.port:
            log.warning("insecure: whoever can reach this address can run code as this user")
        print(f"listening on {address}", flush=True)
        signals.on_drain = supervisor.drain
        signals.wake(loop)
        supervisor.run(lambda: signals.is_urgent or options.owner not in (None, os.getppid()))
        log.info("stopped")


class _Signals:
    """SIGTERM and SIGHUP start a drain. Ctrl-C stops the daemon at once, and so does a second SIGTERM or SIGHUP.

    A private daemon sits out any number of those two. They come from a job scheduler, which sends them to its owner
    as well, and the owner may be saving a checkpoint.
    """

    def __init__(self, is_private: bool) -> None:
        self._is_private = is_private
        self.is_urgent = False
        self.on_drain: Callable[[], None] | None = None
        for request in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if request != signal.SIGHUP or signal.getsignal(request) != signal.SIG_IGN:  # as under nohup
                signal.signal(request, self._handle)
        for warning in (signal.SIGUSR1, signal.SIGUSR2):  # which a job scheduler may send to all of a job's processes
            signal.signal(warning, signal.SIG_IGN)

    def wake(self, loop: EventLoop) -> None:
        """Has each signal end the loop's wait, so that it takes effect at once."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)

        def take() -> None:
            os.read(reader, 256)

        loop.watch(reader, take)

    def _handle(self, request: int, frame: object) -> None:
        drain = self.on_drain
        if not self._is_private:
            self.on_drain = None
        if drain and request != signal.SIGINT:
            log.info("draining: clients may finish what they are doing")
            drain()
        else:
            self.is_urgent = True


def _offers(options: Options) -> list[Offer]:
    found = discover(options.backend, options.devices, options.cpu_devices)
    for problem in found.problems:
        log.warning("not offered: %s", problem)
    offers = [offer.limited_to(options.memory_limit or offer.info.memory_total) for offer in found.offers]
    for number, offer in enumerate(offers):
        info = offer.info
        log.info("device %d: %s, %s (%s)", number, info.name, format_bytes(info.memory_total), info.driver)
        if offer.caveat:
            log.warning("device %d: %s", number, offer.caveat)
    return offers


def _allowed_folder(name: str) -> str:
    """Its real path, which is fixed from here on."""
    path = Path(name).expanduser()
    if not (name and path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
        raise ValueError(f"--allow-folder takes a folder that this user can read, and {name!r} is not one")
    return str(path.resolve())


def _publish_metrics(where: str, supervisor: Supervisor) -> None:
    from tgd.daemon.supervisor import metrics  # it is slow to import, and seldom needed

    log.info("metrics at %s", metrics.publish(where, supervisor.status))


def _public_address(address: Address, advertise: str | None) -> str:
    if address.is_wildcard:
        return str(Address.parse(advertise, address.port) if advertise else Address(net.gethostname(), address.port))
    return str(address)


def _raise_descriptor_limit() -> None:
    """Each client takes several, and some systems start a process with room for 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 10240)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


@contextlib.contextmanager
def _listening(
    address: Address, authenticator: sockets.Authenticator | None, is_private: bool
) -> Iterator[tuple[sockets.Socket, Address]]:
    with contextlib.ExitStack() as stack:
        if address.port is None:
            stack.enter_context(_claim_path(Path(address.location), is_private))
        try:
            socket, address = sockets.listen(address, authenticator)
        except OSError as error:
            raise OSError(f"cannot listen on {address}: {error.strerror}") from None
        stack.callback(socket.close, 200)  # time for a last message to each client
        yield socket, address


@contextlib.contextmanager
def _claim_path(path: Path, is_private: bool) -> Iterator[None]:
    """ZeroMQ would silently take the path from a running daemon, or delete a file that is there."""
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise ValueError(f"{path} is too long for a socket ({_MAX_SOCKET_PATH} bytes at most): pass another --listen")
    if path.exists() and not path.is_socket():
        raise ValueError(f"cannot listen on {path}: it exists, and is not a socket")
    os.umask(0o077)  # engines inherit it, so only this user can open any of the sockets
    make_private(path.parent)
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
