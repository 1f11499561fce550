"""A cluster's links as a whole: connecting, waiting without hanging, and keeping the leases up.

The calling thread uses the engine sockets itself, under a lock that the keep-alive thread only tries.
"""

from __future__ import annotations

import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence

import zmq

from tgd.client.cluster import interrupts
from tgd.client.cluster.lease import Lease
from tgd.client.cluster.link import Link, Request, Traffic
from tgd.runtime.address import Address
from tgd.runtime.errors import Error, HostLost
from tgd.runtime.wire.base import Failure
from tgd.runtime.wire.commands import Forget, Meet, Synced

_TICK = 0.1
_MEETING = 5.0  # seconds for two engines, both known to be up, to reach each other
# A driver can hold up an engine's thread for seconds, so its silence is given longer than its host's.
_ENGINE_PATIENCE = 30.0


class Network:
    def __init__(self, addresses: Sequence[Address], timeout: float, lease: float) -> None:
        self.lock = interrupts.Lock()
        self.traffic = Traffic()
        self.handles = itertools.count(1)
        self.links: list[Link] = []
        self.is_closed = False
        self._timeout = timeout
        self._pid = os.getpid()
        self._unreported: dict[str, Failure] = {}
        self._reported: set[str] = set()
        self._leases: list[Lease] = []
        self._stop = threading.Event()
        self._keeper = threading.Thread(target=self._keep_alive, name="tgd keep-alive", daemon=True)
        try:
            self._leases.extend(Lease(address, timeout, lease) for address in addresses)
            self._await_admission()
            self.links.extend(Link(number, lease, self.traffic) for number, lease in enumerate(self._leases))
            self._keeper.start()
            self._await_engines()
        except BaseException:
            self.close()
            raise

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def make_room(self, link: Link) -> None:
        """Returns once the link can take another batch. Raises if it never will."""
        self._check(link)
        if link.is_crowded():
            link.flush()
        if not link.has_credit():
            self.wait(link, link.has_credit)

    def wait(self, link: Link, is_done: Callable[[], bool]) -> None:
        while True:
            with self.lock:
                if is_done():
                    return
                self._check(link)
                interrupts.uninterrupted.let_through()
                if link.pump(wait=True):
                    continue
                self._tend_links()
            time.sleep(0.001)  # lets another thread have the lock

    def answer(self, link: Link, request: Request) -> memoryview | Synced:
        self.wait(link, lambda: request.answer is not None)
        if isinstance(request.answer, Failure):
            raise self._report(request.answer)
        assert request.answer is not None
        return request.answer

    def sync(self, links: Sequence[Link], wait: bool = True, is_counted: bool = True) -> list[Synced]:
        requests = []
        with self.lock:
            for link in links:
                self.make_room(link)
                has_work = link.has_work()
                requests.append(link.sync(wait))
                link.flush(is_counted=is_counted or has_work)
        answers = []
        for link, request in zip(links, requests):
            answer = self.answer(link, request)
            assert isinstance(answer, Synced)
            self._unreported |= {failure.id: failure for failure in answer.failures}
            answers.append(answer)
        return answers

    def raise_failures(self) -> None:
        """Raises the first failure that no read has shown, with the others as notes."""
        failures, self._unreported = self._unreported, {}
        if errors := [self._report(failure) for key, failure in failures.items() if key not in self._reported]:
            for other in errors[1:]:
                errors[0].add_note(f"also: {other}")
            raise errors[0]

    def introduce(self, pairs: Iterable[tuple[Link, Link]]) -> None:
        """Has engines connect to each other, the first time that they are to exchange data."""
        for first, second in pairs:
            if second not in first.peers:
                key = secrets.token_bytes(32)
                for link, peer in ((first, second), (second, first)):
                    link.peers.add(peer)
                    addresses = str(peer.peer_address), str(link.peer_address)
                    link.add(Meet(peer.number, peer.name, *addresses, key, min(self._timeout, _MEETING)))
                    link.flush()  # each starts to wait for the other now

    def close(self) -> None:
        if self.is_closed or self.is_inherited:
            return
        self.is_closed = True
        self._stop.set()
        if self._keeper.is_alive():
            self._keeper.join()
        with self.lock:
            for lease in self._leases:
                lease.close()
            for link in self.links:
                link.close()
        interrupts.restore_default_handler()

    def _check(self, link: Link) -> None:
        if self.is_closed:
            raise Error(f"the cluster of {link.name} is closed, and its tensors and buffers are gone")
        if self.is_inherited:
            raise Error("a cluster cannot be used after a fork: connect again in this process")
        if link.failure:
            raise link.failure.exception()

    def _report(self, failure: Failure) -> Error:
        self._reported.add(failure.id)
        return failure.exception()

    def _await_admission(self) -> None:
        poller = zmq.Poller()
        for lease in self._leases:
            poller.register(lease.socket, zmq.POLLIN)
        stopwatch = _Stopwatch()
        while True:
            elapsed = stopwatch.lap()
            for lease in self._leases:
                lease.tend(elapsed)
                if lease.failure:
                    raise lease.failure.exception()
            if all(lease.welcome for lease in self._leases):
                return
            poller.poll(20)

    def _await_engines(self) -> None:
        deadline = time.monotonic() + self._timeout
        with self.lock:
            for link in self.links:
                link.ping()
            for link in self.links:
                while not (link.reports or link.pump(wait=True)):
                    self._check(link)
                    interrupts.uninterrupted.let_through()
                    if time.monotonic() > deadline:
                        raise HostLost(f"{link.name} answers, but its engine at {link.address} is out of reach")

    def _keep_alive(self) -> None:
        stopwatch = _Stopwatch()
        while not self._stop.wait(min(_TICK, *(lease.interval for lease in self._leases))):
            elapsed = stopwatch.lap()
            for link in self.links:
                link.lease.tend(elapsed)
                link.silence += elapsed
                link.idleness += elapsed
            if self.lock.inner.acquire(blocking=False):
                try:
                    self._tend_links()
                finally:
                    self.lock.inner.release()

    def _tend_links(self) -> None:
        for link in self.links:
            while link.pump(wait=False):
                pass
            if link.silence > self._timeout + _ENGINE_PATIENCE:
                link.fail(Failure("HostLost", f"{link.name} is up, but this client's engine has stopped answering"))
            if failure := link.failure:
                # Its peers may be waiting for its data. They fail those transfers instead.
                while link.peers:
                    peer = link.peers.pop()
                    peer.add(Forget(link.number, failure))
                    peer.flush()
            elif link.idleness > 1:
                link.flush()
                link.ping()
                link.idleness = 0.0


class _Stopwatch:
    """Time that this process spends suspended doesn't count against a host."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        last, self._last = self._last, time.monotonic()
        return min(self._last - last, 3 * _TICK)
