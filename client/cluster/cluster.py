"""The Cluster: a set of daemons, connected."""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import msgspec

from tgd.client.cluster.connections.engine import EngineConnection
from tgd.client.cluster.connections.pool import ConnectionPool
from tgd.client.cluster.connections.signals import uninterrupted
from tgd.client.cluster.device import Device
from tgd.client.cluster.events.debug import DebugPrinter
from tgd.client.cluster.events.recorder import EventRecorder
from tgd.client.cluster.graph import Graph
from tgd.client.cluster.hosts import Host
from tgd.client.cluster.registry import registry
from tgd.runtime import settings
from tgd.runtime.errors import Error
from tgd.runtime.items import ExecItem


class Cluster:
    """The devices of one or more hosts, and this program's session on each host.

    `tgd.connect` and `tgd.local` return one, and `devices` lists its devices in the order of the hosts. Use it in a
    `with` block, or call `close()`.

    A tensor that names no device goes to the default cluster. A cluster is the default of the thread or asyncio task
    that opened it or entered its `with` block, until it is closed or that thread opens another. A thread that has
    opened none uses the main thread's. Any number of threads may use one cluster.
    """

    def __init__(
        self,
        hosts: Sequence[Host],
        timeout: float,
        lease: float,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        debug = settings.debug()
        self._pool = pool = ConnectionPool(hosts, timeout, lease)
        self._recorder = EventRecorder(pool)
        self._on_close = on_close
        self._compiles = 0
        self._realizations = 0  # how often the program has asked for values
        self._kernel_version = 0  # grows when a search may have found faster kernels, which plans then take up
        self._caches: dict[type, Any] = {}  # what the layers above keep for as long as the cluster is open
        self.devices: tuple[Device, ...] = ()
        for connection, picked in zip(pool.connections, (host.picks for host in hosts)):
            count = len(connection.devices)
            if picked and max(picked) >= count:
                pool.close()
                raise ValueError(f"{connection.name} has no device {max(picked)}: it offers {count}, numbered from 0")
            self.devices += self._devices_of(connection)
        self._printer = DebugPrinter(self._recorder, debug) if debug else None
        registry.add(self)
        atexit.register(self.close)
        for listener in list(registry.listeners):
            listener.on_open(self)

    @staticmethod
    def of(device: Device) -> Cluster:
        """The cluster that a device belongs to. Raises `tgd.Error` if that is closed."""
        if device._cluster not in registry:
            raise Error(f"the cluster of {device.host} is closed, and its tensors and buffers are gone")
        device._pool.check_usable(device.host)
        return device._cluster

    def run(self, items: Iterable[ExecItem]) -> None:
        """Sends items to their hosts, to run as if one after another, and returns without waiting for them."""
        self.capture(items).replay()

    def capture(self, items: Iterable[ExecItem]) -> Graph:
        """Stores items on their hosts without running them. The graph's `replay` runs them, as often as needed."""
        return Graph(self._pool, items)

    def synchronize(self) -> None:
        """Waits for all work sent so far, and raises the first of its errors that no read has shown."""
        self._pool.sync(self._pool.connections)
        self._pool.raise_failures()

    def reconnect(self) -> tuple[Device, ...]:
        """Takes back the lost hosts that answer again, and returns the devices of all hosts that are not lost.

        It does not wait: a lost host is dialled in the background, and a later call takes it back. It then has new
        devices, which replace its old ones in `devices`. What was on those stays lost.
        """
        with uninterrupted:
            for connection in self._pool.take_back():
                self._recorder.include(connection)
                others = (device for device in self.devices if device._connection.number != connection.number)
                devices = (*others, *self._devices_of(connection))
                self.devices = tuple(sorted(devices, key=lambda device: device._connection.number))
        return tuple(device for device in self.devices if not device._is_lost)

    def _devices_of(self, connection: EngineConnection) -> tuple[Device, ...]:
        picked = connection.lease.supervisor.host.picks or range(len(connection.devices))
        return tuple(Device(self, connection, index) for index in picked)

    def _settle(self, devices: Iterable[Device]) -> list[Error]:
        """Waits for the work on these devices' hosts alone, and returns its errors since the last such wait."""
        answers = self._pool.sync(list({device._connection for device in devices}))
        return [failure.exception() for answer in answers for failure in answer.failures]

    def stats(self) -> dict[str, int]:
        """Waits for all work sent so far, and returns the totals since the cluster was opened.

        `kernels` counts launches, and `compiles` the kernels that the client has generated. `messages_sent`,
        `bytes_sent` and `bytes_received` are between the client and its hosts, without keep-alives and this call's own
        messages. `peer_bytes` is what the hosts have sent each other, and `memory_used` what live buffers take now.
        """
        answers = self._pool.sync(self._pool.connections, is_counted=False)
        return {
            "kernels": sum(answer.kernels for answer in answers),
            "compiles": self._compiles,
            **msgspec.structs.asdict(self._pool.traffic),
            "peer_bytes": sum(answer.peer_bytes for answer in answers),
            "memory_used": sum(sum(answer.memory_used) for answer in answers),
        }

    def close(self) -> None:
        """Ends the sessions, which frees all of this cluster's memory and abandons its unfinished work."""
        if not registry.remove(self):
            return
        atexit.unregister(self.close)
        self._caches.clear()
        if self._pool.is_inherited:
            return
        with contextlib.ExitStack() as stack:
            if self._on_close:
                stack.callback(self._on_close)
            stack.callback(self._pool.close)
            if self._printer:
                stack.callback(self._printer.close)
            for listener in list(registry.listeners):
                listener.on_close(self)

    def __enter__(self) -> Self:
        registry.adopt(self)  # another thread may have opened it
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cluster cannot be pickled: connect to its hosts again where it is needed")

    def __repr__(self) -> str:
        return f"<Cluster of {', '.join(map(str, self.devices))}>"
