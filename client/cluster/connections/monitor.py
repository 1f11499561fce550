"""Applies the rules in `liveness.py` to a cluster's engine connections. The caller holds the pool's lock."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from tgd.client.cluster.connections.engine import EngineConnection
from tgd.client.cluster.connections.liveness import GiveUp, Liveness, Member, Observation, SendCommand
from tgd.runtime.keys.tokens import new_secret
from tgd.runtime.stopwatch import Stopwatch

log = logging.getLogger("tgd")


class Monitor:
    def __init__(self, connections: Sequence[EngineConnection], timeout: float) -> None:
        self.has_guards = False  # whether any graph has guarded a buffer against a host's loss
        self._connections = connections
        self._liveness = Liveness([Member(each.name, each.peer_endpoint) for each in connections], timeout)
        self._stopwatch = Stopwatch()

    def introduce(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Has the engines of these hosts connect to each other, unless they are connected."""
        for pair in pairs:
            if pair not in self._liveness.keys:
                self._carry_out(self._liveness.introduce(*pair, new_secret()))

    def on_return(self, connection: EngineConnection) -> None:
        self._liveness.on_return(connection.number, Member(connection.name, connection.peer_endpoint))

    def tick(self) -> None:
        """Takes in all that has arrived, gives up on what is lost, and lets the rest reconnect."""
        elapsed = self._stopwatch.lap()
        for connection in self._connections:
            while not connection.failure and connection.receive():
                pass
            while connection.peer_reports:
                self._liveness.on_report(connection.number, connection.peer_reports.popleft())
        observations = [Observation(each.failure, each.channel.timers.silence) for each in self._connections]
        self._carry_out(self._liveness.review(observations))
        for connection in self._connections:
            if not connection.failure:
                connection.tick(elapsed)

    def _carry_out(self, actions: Iterable[SendCommand | GiveUp]) -> None:
        for action in actions:
            connection = self._connections[action.host]
            if isinstance(action, SendCommand):
                connection.add(action.command)
                connection.flush()
                continue
            connection.fail(action.failure)
            connection.close()
            if action.had_peers and self.has_guards:  # a read of a guarded buffer raises nothing
                text = "%s. Jitted steps that it has not finished leave the other hosts' state as it was"
                log.warning(text, action.failure.text)
