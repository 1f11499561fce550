"""A host's sessions: each client's engine, lease and relays, from its admission to its end."""

from __future__ import annotations

import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from tgd.daemon.supervisor.engine_process import EngineProcess
from tgd.daemon.supervisor.relay import Relays
from tgd.runtime.wire.admission import ClientStatus
from tgd.runtime.wire.base import Failure

log = logging.getLogger("tgd")
_REMEMBERED_ENDINGS = 1024
_TOTALS = ("sessions_started", "refusals", "crashes", "expiries", "kernels", "peer_bytes", "peer_messages")


@dataclass(eq=False)
class Client:
    """An admitted client, and its session on this host."""

    key: bytes = field(repr=False)
    identity: bytes | None  # its public key, if the daemon encrypts
    name: str
    label: str
    version: int
    lease: float
    route: bytes
    engine: EngineProcess
    engine_key: bytes  # the public key of the engine's ticket
    relays: Relays | None = None  # once the engine listens
    ending: Failure | None = None  # while its engine is being ended
    silence: float = 0.0
    idle_seconds: float = 0.0
    batches: int = 0
    start: float = field(default_factory=time.monotonic)

    def status(self) -> ClientStatus:
        usage = self.engine.usage
        return ClientStatus(
            self.name, self.label, self.engine.pid, time.monotonic() - self.start, self.silence,
            usage.is_busy, sum(usage.memory_used), usage.kernels, usage.peer_bytes,
        )  # fmt: skip

    def __str__(self) -> str:
        return f"{self.name} ({self.label}, engine {self.engine.pid})"


class Clients:
    def __init__(self, on_end: Callable[[Client, Failure], None]) -> None:
        self.by_key: dict[bytes, Client] = {}
        self.by_engine_key: dict[bytes, Client] = {}
        self.endings: OrderedDict[bytes, Failure] = OrderedDict()  # why the latest sessions ended, by key
        self.counts = Counter(dict.fromkeys(_TOTALS, 0))
        self._on_end = on_end

    def __iter__(self) -> Iterator[Client]:
        return iter(list(self.by_key.values()))

    def __len__(self) -> int:
        return len(self.by_key)

    def add(self, client: Client) -> None:
        self.by_key[client.key] = self.by_engine_key[client.engine_key] = client
        client.engine.on_end = partial(self._finish, client)
        self.counts["sessions_started"] += 1
        log.info("admitted %s", client)

    def end(self, client: Client, failure: Failure) -> None:
        """The client is told once its engine is gone, and its memory free."""
        client.ending = client.ending or failure
        client.engine.kill()

    def tick(self, seconds: float) -> None:
        for client in self:
            usage = client.engine.usage
            client.idle_seconds = (
                0.0 if usage.is_busy or usage.batches != client.batches else client.idle_seconds + seconds
            )
            client.batches = usage.batches
            client.silence += seconds
            if client.relays:
                client.relays.tick(seconds)
            if client.silence > client.lease and not client.ending:
                self.counts["expiries"] += 1
                text = f"ended the session after {client.lease:g} s of silence; a longer `lease` would keep it"
                self.end(client, Failure("HostLost", text))

    def totals(self) -> dict[str, int]:
        totals = Counter(self.counts)
        for client in self:
            _count_work(totals, client)
        return dict(totals)

    def _finish(self, client: Client, how: str) -> None:
        failure = client.ending or Failure("DeviceError", f"lost this client's engine ({how}); did a kernel crash?")
        del self.by_key[client.key], self.by_engine_key[client.engine_key]
        if client.relays:
            client.relays.close()
        self.endings[client.key] = failure
        if len(self.endings) > _REMEMBERED_ENDINGS:
            self.endings.popitem(last=False)
        self.counts["crashes"] += client.ending is None
        _count_work(self.counts, client)
        level = logging.INFO if client.ending else logging.WARNING
        log.log(level, "%s is gone after %.0f s; the daemon %s", client, time.monotonic() - client.start, failure.text)
        self._on_end(client, failure)


def _count_work(totals: Counter[str], client: Client) -> None:
    usage = client.engine.usage
    totals.update(kernels=usage.kernels, peer_bytes=usage.peer_bytes, peer_messages=usage.peer_messages)
