"""A cluster's links as a whole: connecting, waiting without hanging, and keeping the leases up.

The calling thread uses the engine sockets itself, under a lock that the keep-alive thread only tries. No thread holds
that lock while it waits.
"""

from __future__ import annotations

import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tgd.client.cluster import interrupts
from tgd.client.cluster.bell import Bell
from tgd.client.cluster.contact import await_any
from tgd.client.cluster.hosts import Host
from tgd.client.cluster.lease import Lease
from tgd.client.cluster.link import Link, Request, Traffic
from tgd.client.cluster.locks import Lock, unlocked
from tgd.client.cluster.replays import Replays
from tgd.client.cluster.spans import spanned
from tgd.runtime.errors import Error, HostLost
from tgd.runtime.stopwatch import Stopwatch
from tgd.runtime.tokens import new_secret
from tgd.runtime.wire.base import MAX_PEERS, Failure
from tgd.runtime.wire.channel import TICK
from tgd.runtime.wire.commands import Answer, Command, Forget, Meet, Synced
from tgd.runtime.wire.waiting import Waiter

log = logging.getLogger("tgd")

# A driver can hold up an engine's thread for as long as a build takes, so its silence is given longer than its host's.
_ENGINE_PATIENCE = 120.0
_IDLE_FLUSH = 0.5  # seconds after which frees go out with nothing to ride on
_SLEEP_MS = 25


class Network:
    def __init__(self, hosts: Sequence[Host], timeout: float, lease: float) -> None:
        if len(hosts) > MAX_PEERS:
            raise ValueError(f"a cluster has at most {MAX_PEERS} hosts")
        self.lock = Lock()
        self.traffic = Traffic()
        self.handles = itertools.count(1)
        self.links: list[Link] = []
        self.replays: Replays | None = None  # while engines record
        self.is_closed = self.is_inherited = False
        self.has_guards = False  # whether any graph has had one
        self._timeout = timeout
        self._reported: set[str] = set()
        self._leases: list[Lease] = []
        self._stopwatch = Stopwatch()
        self._waiter = Waiter()
        self._spare_bells: list[Bell] = []
        self._stop = threading.Event()
        self._keeper = threading.Thread(target=self._keep_alive, name="tgd keep-alive", daemon=True)
        _NETWORKS.add(self)
        try:
            self._leases.extend(Lease(host, timeout, lease) for host in hosts)
            self._await_admission()
            for number, admitted in enumerate(self._leases):
                self.links.append(Link(number, admitted, timeout, self.traffic, self._waiter))
            self._keeper.start()
            self._await_engines()
        except BaseException:
            self.close()
            raise

    def lock_with_room(self, *links: Link) -> _Room:
        """Takes the lock, once these links have credit for another batch. Raises if one never will."""
        return _Room(self, links)

    @spanned("wait")
    def wait(self, link: Link, is_done: Callable[[], bool]) -> None:
        advance, sleep = partial(self._advance, link, is_done), partial(self._sleep, link, is_done)
        while not is_done():
            self._waiter.wait(advance, sleep)
            interrupts.uninterrupted.let_through()

    def answer(self, link: Link, request: Request) -> memoryview | Answer:
        if request.answer is None:
            self.wait(link, lambda: request.answer is not None)
        link.lead.cost = 0
        if isinstance(request.answer, Failure):
            raise self._report(request.answer)
        assert request.answer is not None
        return request.answer

    def question(self, link: Link, make: Callable[[int], Command]) -> memoryview | Answer:
        """One that the engine answers at once, so it needs no credit. It does not count as traffic."""
        with self.lock:
            self.check(link)
            has_work = link.has_work()
            request = link.ask(make)
            link.flush(is_counted=has_work)
        return self.answer(link, request)

    def sync(self, links: Sequence[Link], wait: bool = True, is_counted: bool = True) -> list[Synced]:
        requests = []
        with self.lock_with_room(*links):
            for link in links:
                has_work = link.has_work()
                requests.append(link.sync(wait))
                link.flush(is_counted=is_counted or has_work)
        answers = []
        for link, request in zip(links, requests):
            answer = self.answer(link, request)
            assert isinstance(answer, Synced)
            answers.append(answer)
        return answers

    def raise_failures(self) -> None:
        """Raises the first failure that no read has shown, with the others as notes."""
        failures: dict[str, Failure] = {}
        with self.lock:
            for link in self.links:
                failures |= link.failures
                link.failures.clear()
        if errors := [self._report(failure) for key, failure in failures.items() if key not in self._reported]:
            for other in errors[1:]:
                errors[0].add_note(f"also: {other}")
            raise errors[0]

    def introduce(self, pairs: Iterable[tuple[Link, Link]]) -> None:
        """Has engines connect to each other, unless they are connected."""
        for first, second in pairs:
            if second not in first.meetings:
                key = new_secret()
                for link, peer in ((first, second), (second, first)):
                    link.meetings[peer] = key
                    link.add(Meet(peer.number, peer.peer_door, key, self._timeout))
                    link.flush()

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
            self._spare_bells.clear()
        interrupts.restore_handlers()

    def check_usable(self, host: str) -> None:
        if self.is_closed:
            raise Error(f"the cluster of {host} is closed, and its tensors and buffers are gone")
        if self.is_inherited:
            raise Error("a cluster cannot be used after a fork: connect again in this process")

    def check(self, link: Link) -> None:
        self.check_usable(link.name)
        if link.failure:
            raise link.failure.exception()

    def _advance(self, link: Link, is_done: Callable[[], bool]) -> bool:
        with self.lock:
            if is_done():
                return True
            self.check(link)
            return link.pump()

    def _sleep(self, link: Link, is_done: Callable[[], bool]) -> bool:
        """Until a message comes, or for a moment."""
        with self.lock:
            if self._advance(link, is_done):
                return True
            link.sleepers.add(bell := self._spare_bells.pop() if self._spare_bells else Bell())
            descriptors = link.descriptors()
        is_woken = True
        try:
            is_woken = bell.sleep(descriptors, _SLEEP_MS)
        finally:
            with self.lock:
                link.sleepers.remove(bell)
                bell.reset()
                if not self.is_closed:
                    self._spare_bells.append(bell)
                    if is_woken:
                        link.pump()
                    else:
                        self._tend_links()
        return is_woken

    def _report(self, failure: Failure) -> Error:
        self._reported.add(failure.id)
        return failure.exception()

    def _await_admission(self) -> None:
        stopwatch = Stopwatch()
        while True:
            elapsed = stopwatch.lap()
            for lease in self._leases:
                lease.tend(elapsed)
                if lease.contact.failure:
                    raise lease.contact.failure.exception()
            if all(lease.welcome for lease in self._leases):
                return
            await_any([lease.contact for lease in self._leases])

    def _await_engines(self) -> None:
        for link in self.links:
            channel = link.channel
            self.wait(link, lambda: channel.route is not None or channel.silence > self._timeout)  # noqa: B023
            if channel.route is None:
                raise HostLost(f"{link.name} answers, but this client's engine there does not")

    def _keep_alive(self) -> None:
        stopwatch = Stopwatch()
        while not self._stop.wait(min(TICK, *(lease.interval / 2 for lease in self._leases))):
            elapsed = stopwatch.lap()
            for lease in self._leases:
                lease.tend(elapsed)
            if self.lock.inner.acquire(blocking=False):
                try:
                    self._tend_links()
                finally:
                    self.lock.inner.release()

    def _tend_links(self) -> None:
        elapsed = self._stopwatch.lap()
        for link in self.links:
            while not link.failure and link.pump():
                pass
            if link.channel.silence > self._timeout + _ENGINE_PATIENCE:
                link.fail(Failure("HostLost", f"{link.name} is up, but this client's engine has stopped answering"))
            if link.failure:
                self._give_up(link, link.failure)
                continue
            for peer, key in list(link.meetings.items()):
                if key in link.unheard and key in peer.unheard and not peer.failure:
                    self._part(link, peer, self._cut_off(link, peer))
            link.channel.tend(elapsed)
            link.idleness += elapsed
            if link.idleness > _IDLE_FLUSH:
                link.flush()

    def _give_up(self, link: Link, failure: Failure) -> None:
        if link.meetings and self.has_guards:  # a read of what was left as it was raises nothing
            log.warning(
                "%s. Jitted steps that it has not finished leave the other hosts' state as it was", failure.text
            )
        for peer in list(link.meetings):
            self._part(link, peer, failure.as_loss_of(link.name))
        link.close()

    def _part(self, first: Link, second: Link, failure: Failure) -> None:
        """Each may be waiting for the other's data. They fail those transfers instead."""
        for link, peer in ((first, second), (second, first)):
            link.unheard.discard(link.meetings.pop(peer))
            link.add(Forget(peer.number, failure))
            link.flush()

    def _cut_off(self, first: Link, second: Link) -> Failure:
        text = (
            f"{first.name} and {second.name} cannot reach each other: they dialled {second.peer_door.daemon} and "
            f"{first.peer_door.daemon} for {self._timeout:g} s. If they know each other by other addresses, "
            "give those to `tgd serve --advertise`"
        )
        return Failure("HostLost", text, f"cut {next(self.handles)}")


class _Room:
    def __init__(self, network: Network, links: Sequence[Link]) -> None:
        self._network = network
        self._links = links

    def __enter__(self) -> None:
        network = self._network
        while True:
            with network.lock:
                for link in self._links:
                    network.check(link)
                    link.flush_if_crowded()
                if not (short := [link for link in self._links if not link.has_credit()]):
                    return network.lock.__enter__()
            unlocked(partial(network.wait, short[0], short[0].has_credit))

    def __exit__(self, *exception: object) -> None:
        self._network.lock.__exit__()


def _disown_all() -> None:
    """In a forked child. The thread that holds a lock may not have come along."""
    for network in _NETWORKS:
        network.is_inherited, network.lock = True, Lock()


_NETWORKS: weakref.WeakSet[Network] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
