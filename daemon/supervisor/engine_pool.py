"""A host's engine processes: the warm spare, those that serve clients, and the memory that they claim."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from tgd.daemon.control import Claim, Granted, Ready, Trim
from tgd.daemon.supervisor.engine_process import EngineProcess
from tgd.daemon.supervisor.event_loop import EventLoop
from tgd.daemon.supervisor.memory_accounts import MemoryAccounts

log = logging.getLogger("tgd")
_SPARE_DELAY = 2.0  # a new client needs the cores more than the next one needs a warm engine


class EnginePool:
    def __init__(
        self,
        loop: EventLoop,
        accounts: MemoryAccounts,
        first: EngineProcess,
        spawn: Callable[[], EngineProcess],
        keeps_spare: bool,
    ) -> None:
        self._loop = loop
        self._accounts = accounts
        self._spawn = spawn
        self._keeps_spare = keeps_spare
        self._all: set[EngineProcess] = set()
        self._spare: EngineProcess | None = self._adopt(first)
        self._until_spare: float | None = None

    def take(self) -> EngineProcess:
        engine, self._spare = self._spare or self._adopt(self._spawn()), None
        self._until_spare = _SPARE_DELAY if self._keeps_spare else None
        return engine

    def tick(self, seconds: float) -> None:
        if self._until_spare is not None:
            self._until_spare -= seconds
            if self._until_spare <= 0:
                self._until_spare = None
                try:
                    self._spare = self._adopt(self._spawn())
                except OSError as error:
                    log.warning("cannot start a spare engine: %s", error)

    def close(self) -> None:
        for engine in self._all:
            engine.kill()
        for engine in self._all:
            engine.reap()

    def _adopt(self, engine: EngineProcess) -> EngineProcess:
        self._all.add(engine)
        self._loop.watch(engine.descriptor, partial(self._receive, engine))
        return engine

    def _receive(self, engine: EngineProcess) -> None:
        message = engine.receive()
        if isinstance(message, Claim):
            self._grant(engine, message)
        elif isinstance(message, Ready):
            engine.on_ready()
        elif message is None:
            # Its end of the pipe closes after its memory is free, so the accounts never run ahead of the device.
            self._all.remove(engine)
            self._loop.forget(engine.descriptor)
            self._accounts.close(engine)
            how = engine.reap()
            if engine is self._spare:
                log.warning("the spare engine ended with %s", how)
                self._spare = None
            engine.on_end(how)

    def _grant(self, engine: EngineProcess, claim: Claim) -> None:
        allowance = self._accounts.claim(engine, claim.device, claim.total)
        engine.send(Granted(allowance))
        if allowance.claimed < claim.total:
            for other in self._all - {engine, self._spare}:
                other.send(Trim())
