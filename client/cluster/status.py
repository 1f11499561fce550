"""Asks daemons how they are, without becoming their client."""

from __future__ import annotations

from collections.abc import Sequence

from tgd.client.cluster.connections.supervisor import SupervisorConnection, await_any
from tgd.client.cluster.hosts import Host
from tgd.runtime.errors import Error
from tgd.runtime.stopwatch import Stopwatch
from tgd.runtime.wire.admission import HostStatus, Inquire, Status
from tgd.runtime.wire.base import VERSIONS


def fetch_status(hosts: Sequence[Host], timeout: float) -> list[HostStatus | Error]:
    """Each host's status, or the reason why it gave none. All are asked at once."""
    answers: dict[int, HostStatus | Error] = {}
    supervisors = {number: SupervisorConnection(host, timeout) for number, host in enumerate(hosts)}
    try:
        stopwatch = Stopwatch()
        while waiting := {number: supervisor for number, supervisor in supervisors.items() if number not in answers}:
            elapsed = stopwatch.lap()
            for number, supervisor in waiting.items():
                if isinstance(answer := supervisor.exchange(Inquire(VERSIONS), 0.2, elapsed), Status):
                    answers[number] = answer.host
                elif supervisor.failure:
                    answers[number] = supervisor.failure.exception()
            await_any(list(waiting.values()))
    finally:
        for supervisor in supervisors.values():
            supervisor.close()
    return [answers[number] for number in range(len(hosts))]
