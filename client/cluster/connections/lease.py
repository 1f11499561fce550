"""A session with a host's supervisor: admission, and then the lease that tells each side the other is there."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Sequence

from tgd.client.cluster.connections.supervisor import SupervisorConnection, await_any
from tgd.client.cluster.hosts import Host
from tgd.runtime.keys.tokens import new_secret, redacted
from tgd.runtime.stopwatch import Stopwatch
from tgd.runtime.wire.admission import Goodbye, Hello, Renew, Welcome
from tgd.runtime.wire.base import VERSIONS

_FAREWELL = 2.0  # seconds


class Lease:
    """One thread at a time calls `tick`: the one that connects, and then the keep-alive thread."""

    def __init__(self, host: Host, timeout: float, seconds: float) -> None:
        self.supervisor = SupervisorConnection(host, timeout)
        self.key = new_secret()
        self.welcome: Welcome | None = None
        self._timeout = timeout
        self._hello = Hello(VERSIONS, seconds, self.key, _printable(host.name), _printable(_own_label()))

    @property
    def interval(self) -> float:
        return min(0.2, self._timeout / 10, (self.welcome or self._hello).lease / 5)

    def tick(self, elapsed: float) -> None:
        message = Renew(self.welcome.epoch, self.key) if self.welcome else self._hello
        if isinstance(answer := self.supervisor.exchange(message, self.interval, elapsed), Welcome):
            self.welcome = answer

    def successor(self) -> Lease:
        """A new session with the same host, which has yet to admit it."""
        lease = Lease(self.supervisor.host, self._timeout, self._hello.lease)
        lease.supervisor.gives_up_if_refused = self.supervisor.gives_up_if_refused
        return lease

    def close(self) -> None:
        """Ends the session, and waits a moment to hear that its memory is free."""
        supervisor, deadline = self.supervisor, time.monotonic() + min(self._timeout, _FAREWELL)
        supervisor.receive()
        supervisor.send(Goodbye(self.key))
        while supervisor.reached and not supervisor.failure and time.monotonic() < deadline:
            await_any([supervisor])
            supervisor.receive()
        supervisor.close()


def await_admission(leases: Sequence[Lease]) -> None:
    """Returns once every host has admitted this client. Raises if one does not."""
    stopwatch = Stopwatch()
    while True:
        elapsed = stopwatch.lap()
        for lease in leases:
            lease.tick(elapsed)
            if lease.supervisor.failure:
                raise lease.supervisor.failure.exception()
        if all(lease.welcome for lease in leases):
            return
        await_any([lease.supervisor for lease in leases])


def _own_label() -> str:
    script = redacted(os.path.basename(sys.argv[0])) if sys.argv else ""
    program = {"__main__.py": os.path.basename(os.path.dirname(sys.argv[0]))}.get(script, script) if script else ""
    return f"{program if program[:1].isalnum() else 'python'}, pid {os.getpid()} on {socket.gethostname()}"


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()[:256]
