"""A cluster's connections as a whole: connecting, waiting without hanging, and keeping the leases up.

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

from tgd.client.cluster.connections import signals
from tgd.client.cluster.connections.engine import EngineConnection, Request, Traffic
from tgd.client.cluster.connections.lease import Lease
from tgd.client.cluster.connections.locks import Lock, unlocked
from tgd.client.cluster.connections.supervisor import await_any
from tgd.client.cluster.connections.wakeup import Wakeup
from tgd.client.cluster.events.replays import Replays
from tgd.client.cluster.events.spans import spanned
from tgd.client.cluster.hosts import Host
from tgd.runtime.errors import Error, HostLost
from tgd.runtime.keys.tokens import new_secret
from tgd.runtime.stopwatch import Stopwatch
from tgd.runtime.wire.base import MAX_PEERS, Failure
from tgd.runtime.wire.channel import TICK
from tgd.runtime.wire.commands import Answer, Command, Forget, Meet, Synced
from tgd.runtime.wire.waiting import Waiter

log = logging.getLogger("tgd")

# A driver can hold up an engine's thread for as long as a build takes, so its silence is given longer than its host's.
_ENGINE_PATIENCE = 120.0
_IDLE_FLUSH = 0.5  # seconds after which frees go out with nothing to ride on
_SLEEP_MS = 25


class ConnectionPool:
    def __init__(self, hosts: Sequence[Host], timeout: float, lease: float) -> None:
        if len(hosts) > MAX_PEERS:
            raise ValueError(f"a cluster has at most {MAX_PEERS} hosts")
        self.lock = Lock()
        self.traffic = Traffic()
        self.handles = itertools.count(1)
        self.connections: list[EngineConnection] = []
        self.replays: Replays | None = None  # while engines record
        self.is_closed = self.is_inherited = False
        self.has_guards = False  # whether any graph has had one
        self._timeout = timeout
        self._reported: set[str] = set()
        self._leases: list[Lease] = []
        self._stopwatch = Stopwatch()
        self._waiter = Waiter()
        self._spare_wakeups: list[Wakeup] = []
        self._stop = threading.Event()
        self._keeper = threading.Thread(target=self._keep_alive, name="tgd keep-alive", daemon=True)
        _NETWORKS.add(self)
        try:
            self._leases.extend(Lease(host, timeout, lease) for host in hosts)
            self._await_admission()
            for number, admitted in enumerate(self._leases):
                self.connections.append(EngineConnection(number, admitted, timeout, self.traffic, self._waiter))
            self._keeper.start()
            self._await_engines()
        except BaseException:
            self.close()
            raise

    def lock_with_room(self, *connections: EngineConnection) -> _Room:
        """Takes the lock, once these connections have credit for another batch. Raises if one never will."""
        return _Room(self, connections)

    @spanned("wait")
    def wait(self, connection: EngineConnection, is_done: Callable[[], bool]) -> None:
        advance, sleep = partial(self._advance, connection, is_done), partial(self._sleep, connection, is_done)
        while not is_done():
            self._waiter.wait(advance, sleep)
            signals.uninterrupted.let_through()

    def answer(self, connection: EngineConnection, request: Request) -> memoryview | Answer:
        if request.answer is None:
            self.wait(connection, lambda: request.answer is not None)
        connection.lead.cost = 0
        if isinstance(request.answer, Failure):
            raise self._report(request.answer)
        assert request.answer is not None
        return request.answer

    def question(self, connection: EngineConnection, make: Callable[[int], Command]) -> memoryview | Answer:
        """One that the engine answers at once, so it needs no credit. It does not count as traffic."""
        with self.lock:
            self.check(connection)
            has_work = connection.has_work()
            request = connection.ask(make)
            connection.flush(is_counted=has_work)
        return self.answer(connection, request)

    def sync(self, connections: Sequence[EngineConnection], wait: bool = True, is_counted: bool = True) -> list[Synced]:
        requests = []
        with self.lock_with_room(*connections):
            for connection in connections:
                has_work = connection.has_work()
                requests.append(connection.sync(wait))
                connection.flush(is_counted=is_counted or has_work)
        answers = []
        for connection, request in zip(connections, requests):
            answer = self.answer(connection, request)
            assert isinstance(answer, Synced)
            answers.append(answer)
        return answers

    def raise_failures(self) -> None:
        """Raises the first failure that no read has shown, with the others as notes."""
        failures: dict[str, Failure] = {}
        with self.lock:
            for connection in self.connections:
                failures |= connection.failures
                connection.failures.clear()
        if errors := [self._report(failure) for key, failure in failures.items() if key not in self._reported]:
            for other in errors[1:]:
                errors[0].add_note(f"also: {other}")
            raise errors[0]

    def introduce(self, pairs: Iterable[tuple[EngineConnection, EngineConnection]]) -> None:
        """Has engines connect to each other, unless they are connected."""
        for first, second in pairs:
            if second not in first.meetings:
                key = new_secret()
                for connection, peer in ((first, second), (second, first)):
                    connection.meetings[peer] = key
                    connection.add(Meet(peer.number, peer.peer_endpoint, key, self._timeout))
                    connection.flush()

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
            for connection in self.connections:
                connection.close()
            self._spare_wakeups.clear()
        signals.restore_handlers()

    def check_usable(self, host: str) -> None:
        if self.is_closed:
            raise Error(f"the cluster of {host} is closed, and its tensors and buffers are gone")
        if self.is_inherited:
            raise Error("a cluster cannot be used after a fork: connect again in this process")

    def check(self, connection: EngineConnection) -> None:
        self.check_usable(connection.name)
        if connection.failure:
            raise connection.failure.exception()

    def _advance(self, connection: EngineConnection, is_done: Callable[[], bool]) -> bool:
        with self.lock:
            if is_done():
                return True
            self.check(connection)
            return connection.pump()

    def _sleep(self, connection: EngineConnection, is_done: Callable[[], bool]) -> bool:
        """Until a message comes, or for a moment."""
        with self.lock:
            if self._advance(connection, is_done):
                return True
            connection.sleepers.add(wakeup := self._spare_wakeups.pop() if self._spare_wakeups else Wakeup())
            descriptors = connection.descriptors()
        is_woken = True
        try:
            is_woken = wakeup.sleep(descriptors, _SLEEP_MS)
        finally:
            with self.lock:
                connection.sleepers.remove(wakeup)
                wakeup.reset()
                if not self.is_closed:
                    self._spare_wakeups.append(wakeup)
                    if is_woken:
                        connection.pump()
                    else:
                        self._tend_connections()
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
                if lease.supervisor.failure:
                    raise lease.supervisor.failure.exception()
            if all(lease.welcome for lease in self._leases):
                return
            await_any([lease.supervisor for lease in self._leases])

    def _await_engines(self) -> None:
        for connection in self.connections:
            channel = connection.channel
            self.wait(connection, lambda: channel.route is not None or channel.silence > self._timeout)  # noqa: B023
            if channel.route is None:
                raise HostLost(f"{connection.name} answers, but this client's engine there does not")

    def _keep_alive(self) -> None:
        stopwatch = Stopwatch()
        while not self._stop.wait(min(TICK, *(lease.interval / 2 for lease in self._leases))):
            elapsed = stopwatch.lap()
            for lease in self._leases:
                lease.tend(elapsed)
            if self.lock.inner.acquire(blocking=False):
                try:
                    self._tend_connections()
                finally:
                    self.lock.inner.release()

    def _tend_connections(self) -> None:
        elapsed = self._stopwatch.lap()
        for connection in self.connections:
            while not connection.failure and connection.pump():
                pass
            if connection.channel.silence > self._timeout + _ENGINE_PATIENCE:
                connection.fail(
                    Failure("HostLost", f"{connection.name} is up, but this client's engine has stopped answering")
                )
            if connection.failure:
                self._give_up(connection, connection.failure)
                continue
            for peer, key in list(connection.meetings.items()):
                if key in connection.unheard and key in peer.unheard and not peer.failure:
                    self._part(connection, peer, self._cut_off(connection, peer))
            connection.channel.tend(elapsed)
            connection.idleness += elapsed
            if connection.idleness > _IDLE_FLUSH:
                connection.flush()

    def _give_up(self, connection: EngineConnection, failure: Failure) -> None:
        if connection.meetings and self.has_guards:  # a read of what was left as it was raises nothing
            log.warning(
                "%s. Jitted steps that it has not finished leave the other hosts' state as it was", failure.text
            )
        for peer in list(connection.meetings):
            self._part(connection, peer, failure.as_loss_of(connection.name))
        connection.close()

    def _part(self, first: EngineConnection, second: EngineConnection, failure: Failure) -> None:
        """Each may be waiting for the other's data. They fail those transfers instead."""
        for connection, peer in ((first, second), (second, first)):
            connection.unheard.discard(connection.meetings.pop(peer))
            connection.add(Forget(peer.number, failure))
            connection.flush()

    def _cut_off(self, first: EngineConnection, second: EngineConnection) -> Failure:
        text = (
            f"{first.name} and {second.name} cannot reach each other: they dialled {second.peer_endpoint.daemon} and "
            f"{first.peer_endpoint.daemon} for {self._timeout:g} s. If they know each other by other addresses, "
            "give those to `tgd serve --advertise`"
        )
        return Failure("HostLost", text, f"cut {next(self.handles)}")


class _Room:
    def __init__(self, pool: ConnectionPool, connections: Sequence[EngineConnection]) -> None:
        self._pool = pool
        self._connections = connections

    def __enter__(self) -> None:
        pool = self._pool
        while True:
            with pool.lock:
                for connection in self._connections:
                    pool.check(connection)
                    connection.flush_if_crowded()
                if not (short := [connection for connection in self._connections if not connection.has_credit()]):
                    return pool.lock.__enter__()
            unlocked(partial(pool.wait, short[0], short[0].has_credit))

    def __exit__(self, *exception: object) -> None:
        self._pool.lock.__exit__()


def _disown_all() -> None:
    """In a forked child. The thread that holds a lock may not have come along."""
    for pool in _NETWORKS:
        pool.is_inherited, pool.lock = True, Lock()


_NETWORKS: weakref.WeakSet[ConnectionPool] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
