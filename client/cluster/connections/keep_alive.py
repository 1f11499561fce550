"""The thread that keeps a cluster's sessions alive while the program is busy with other things."""

from __future__ import annotations

import threading

from tgd.client.cluster.connections.lease import Lease
from tgd.client.cluster.connections.locks import Lock
from tgd.client.cluster.connections.monitor import Monitor
from tgd.runtime.stopwatch import Stopwatch
from tgd.runtime.wire.reconnection import TICK


class KeepAlive(threading.Thread):
    """It only tries the lock, so that the leases are renewed however long another thread holds that."""

    def __init__(self, leases: list[Lease], monitor: Monitor, lock: Lock) -> None:
        super().__init__(name="tgd keep-alive", daemon=True)
        self._leases = leases
        self._monitor = monitor
        self._pool_lock = lock.inner
        self._is_over = threading.Event()
        self._ticking = threading.Lock()

    def run(self) -> None:
        stopwatch = Stopwatch()
        while not self._is_over.wait(min(TICK, *(lease.interval / 2 for lease in self._leases))):
            elapsed = stopwatch.lap()
            with self._ticking:
                for lease in self._leases:
                    lease.tick(elapsed)
            if self._pool_lock.acquire(blocking=False):
                try:
                    self._monitor.tick()
                finally:
                    self._pool_lock.release()

    def start_over(self, number: int) -> None:
        """Ends a host's session, and asks the host for a new one."""
        with self._ticking:
            old = self._leases[number]
            self._leases[number] = old.successor()
        old.close()

    def stop(self) -> None:
        self._is_over.set()
        if self.is_alive():
            self.join()
