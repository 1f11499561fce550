"""A cluster's connections as a whole: opening and closing them, and waiting for credit and for answers.

The calling thread uses the engine sockets itself, under one lock. No thread holds that lock while it waits.
"""

from __future__ import annotations

import itertools
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from tgd.client.cluster.connections.engine import EngineConnection, Request, Traffic
from tgd.client.cluster.connections.keep_alive import KeepAlive
from tgd.client.cluster.connections.lease import Lease, await_admission
from tgd.client.cluster.connections.locks import Lock, unlocked
from tgd.client.cluster.connections.monitor import Monitor
from tgd.client.cluster.connections.signals import uninterrupted
from tgd.client.cluster.connections.wakeup import Wakeup
from tgd.client.cluster.events.replays import Replays
from tgd.client.cluster.events.spans import spanned
from tgd.client.cluster.hosts import Host
from tgd.runtime.errors import Error, HostLost
from tgd.runtime.wire.base import MAX_PEERS, Failure
from tgd.runtime.wire.commands import Answer, Command, Synced
from tgd.runtime.wire.waiting import Waiter

_SLEEP_MS = 25

log = logging.getLogger("tgd")


class ConnectionPool:
    """One session on each host: a lease from its supervisor, and a connection to its engine."""

    def __init__(self, hosts: Sequence[Host], timeout: float, lease: float) -> None:
        if len(hosts) > MAX_PEERS:
            raise ValueError(f"a cluster has at most {MAX_PEERS} hosts")
        self.lock = Lock()
        self.traffic = Traffic()
        self.handles = itertools.count(1)
        self.connections: list[EngineConnection] = []
        self.replays: Replays | None = None  # while engines record
        self.is_closed = self.is_inherited = False
        self._timeout = timeout
        self._reported: set[str] = set()
        self._leases: list[Lease] = []
        self._waiter = Waiter()
        self._spare_wakeups: list[Wakeup] = []
        self._keep_alive: KeepAlive | None = None
        os.register_at_fork(after_in_child=partial(_disown, weakref.ref(self)))
        try:
            self._leases.extend(Lease(host, timeout, lease) for host in hosts)
            await_admission(self._leases)
            for number, admitted in enumerate(self._leases):
                self.connections.append(EngineConnection(number, admitted, timeout, self.traffic, self._waiter))
            self.monitor = Monitor(self.connections, timeout)
            self._keep_alive = KeepAlive(self._leases, self.monitor, self.lock)
            self._keep_alive.start()
            self._await_engines(timeout)
        except BaseException:
            self.close()
            raise

    def lock_with_credit(self, *connections: EngineConnection) -> _CreditLock:
        """Takes the lock, once these connections have credit for another batch. Raises if one never will."""
        return _CreditLock(self, connections)

    def wait(self, connection: EngineConnection, is_done: Callable[[], bool]) -> None:
        self.wait_for_any((connection,), is_done)

    @spanned("wait")
    def wait_for_any(self, connections: Sequence[EngineConnection], is_done: Callable[[], bool]) -> None:
        """Takes in these connections' messages until `is_done`. Raises if one of them is lost."""
        advance, sleep = partial(self._advance, connections, is_done), partial(self._sleep, connections, is_done)
        while not is_done():
            with uninterrupted:  # once for all of the polls, each of which takes the lock
                self._waiter.wait(advance, sleep)
            uninterrupted.let_through()

    def answer(self, connection: EngineConnection, request: Request) -> memoryview | Answer:
        if request.answer is None:
            self.wait(connection, lambda: request.answer is not None)
        connection.lead.cost = 0
        if isinstance(request.answer, Failure):
            raise self._report(request.answer)
        assert request.answer is not None
        return request.answer

    def request(self, connection: EngineConnection, make: Callable[[int], Command]) -> memoryview | Answer:
        """Sends a request that the engine answers at once. It needs no credit, and does not count as traffic."""
        with self.lock:
            self.check(connection)
            has_work = connection.has_work()
            request = connection.ask(make)
            connection.flush(is_counted=has_work)
        return self.answer(connection, request)

    def sync(self, connections: Sequence[EngineConnection], wait: bool = True, is_counted: bool = True) -> list[Synced]:
        requests = []
        with self.lock_with_credit(*connections):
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

    def take_back(self) -> list[EngineConnection]:
        """New connections to the lost hosts that have admitted this client again. The others go on being dialled."""
        returned = []
        with self.lock:
            self.check_usable(self.connections[0].name)
            lost = [connection for connection in self.connections if connection.failure]
            if lost:
                self.monitor.tick()  # the other engines forget a host before they meet it again
            for old in lost:
                if self._is_readmitted(old):
                    new = EngineConnection(
                        old.number, self._leases[old.number], self._timeout, self.traffic, self._waiter
                    )
                    self.connections[old.number] = new
                    self.monitor.on_return(new)
                    self._reported.add(Failure("HostLost", "").as_loss_of(old.name).id)
                    returned.append(new)
        return returned

    def _is_readmitted(self, old: EngineConnection) -> bool:
        """Starts a new attempt if none is under way."""
        assert self._keep_alive
        lease = self._leases[old.number]
        failure, picks = lease.supervisor.failure, lease.supervisor.host.picks
        if lease is old.lease:
            pass
        elif failure:
            if failure.kind != "HostLost":
                log.warning("%s. It stays out of the cluster for now", failure.text)
        elif lease.welcome and picks and max(picks) >= len(lease.welcome.devices):
            log.warning("%s is back without its device %d. It stays out of the cluster for now", old.name, max(picks))
        else:
            return lease.welcome is not None
        self._keep_alive.start_over(old.number)
        return False

    def close(self) -> None:
        if self.is_closed or self.is_inherited:
            return
        self.is_closed = True
        if self._keep_alive:
            self._keep_alive.stop()
        with self.lock:
            for lease in self._leases:
                lease.close()
            for connection in self.connections:
                connection.close()
            self._spare_wakeups.clear()

    def check_usable(self, host: str) -> None:
        if self.is_closed:
            raise Error(f"the cluster of {host} is closed, and its tensors and buffers are gone")
        if self.is_inherited:
            raise Error("a cluster cannot be used after a fork: connect again in this process")

    def check(self, connection: EngineConnection) -> None:
        self.check_usable(connection.name)
        if connection.failure:
            raise connection.failure.exception()

    def _advance(self, connections: Sequence[EngineConnection], is_done: Callable[[], bool]) -> bool:
        with self.lock:
            if is_done():
                return True
            for connection in connections:
                self.check(connection)
                if connection.receive():
                    return True
            return False

    def _sleep(self, connections: Sequence[EngineConnection], is_done: Callable[[], bool]) -> bool:
        """Sleeps until a message comes, or for a moment. Returns whether one came."""
        with self.lock:
            if self._advance(connections, is_done):
                return True
            wakeup, descriptors = self._spare_wakeups.pop() if self._spare_wakeups else Wakeup(), []
            for connection in connections:
                connection.sleepers.add(wakeup)
                descriptors += connection.descriptors()
        is_woken = True
        try:
            is_woken = wakeup.sleep(descriptors, _SLEEP_MS)
        finally:
            with self.lock:
                for connection in connections:
                    connection.sleepers.remove(wakeup)
                wakeup.clear()
                if not self.is_closed:
                    self._spare_wakeups.append(wakeup)
                    if is_woken:
                        for connection in connections:
                            connection.receive()
                    else:
                        self.monitor.tick()
        return is_woken

    def _report(self, failure: Failure) -> Error:
        self._reported.add(failure.id)
        return failure.exception()

    def _await_engines(self, timeout: float) -> None:
        for connection in self.connections:
            channel = connection.channel
            self.wait(connection, lambda: channel.route is not None or channel.timers.silence > timeout)  # noqa: B023
            if channel.route is None:
                raise HostLost(f"{connection.name} answers, but this client's engine there does not")


class _CreditLock:
    """The context manager that `lock_with_credit` returns."""

    def __init__(self, pool: ConnectionPool, connections: Sequence[EngineConnection]) -> None:
        self._pool = pool
        self._connections = connections

    def __enter__(self) -> None:
        pool = self._pool
        while True:
            pool.lock.__enter__()
            try:
                for connection in self._connections:
                    pool.check(connection)
                    connection.flush_if_crowded()
                if not (short := [connection for connection in self._connections if not connection.has_credit()]):
                    return
            except BaseException:
                pool.lock.__exit__()
                raise
            pool.lock.__exit__()
            unlocked(partial(pool.wait, short[0], short[0].has_credit))

    def __exit__(self, *exception: object) -> None:
        self._pool.lock.__exit__()


def _disown(reference: weakref.ref[ConnectionPool]) -> None:
    """In a forked child. The thread that holds the lock may not have come along."""
    if pool := reference():
        pool.is_inherited, pool.lock = True, Lock()
