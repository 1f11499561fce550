"""All that a profile has recorded, in nanoseconds on the client's clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from tgd.client.cluster.events.recorder import Collected, Event
from tgd.client.cluster.events.spans import Mark, Span
from tgd.runtime.events import Kind
from tgd.runtime.sources import is_generated, kernel_source


@dataclass
class Timeline:
    start: int = 0
    end: int = 0
    devices: dict[str, None] = field(default_factory=dict)  # in order
    collected: Collected = field(default_factory=Collected)
    spans: list[Span] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # of the kernels that have been named
    _names: dict[tuple[str, str], str] = field(default_factory=dict)

    def kernel_name(self, event: Event) -> str:
        """Hand-written kernels may share a name, and then get a number."""
        assert event.source
        key = event.name, "" if is_generated(event.name) else event.source
        if key not in self._names:
            count = 1 + sum(name == event.name for name, _ in self._names) if event.name in self.sources else 1
            self._names[key] = f"{event.name} ({count})" if count > 1 else event.name
            self.sources[self._names[key]] = kernel_source(event.source, event.name)
        return self._names[key]

    def marks(self) -> dict[Mark, tuple[int, int]]:
        """When the work of each marked call began and ended on the devices, in the order of the calls."""
        found: dict[Mark, tuple[int, int]] = {}
        for event in self.collected.events:
            if event.mark:
                start, end = found.get(event.mark, (event.start, event.end))
                found[event.mark] = min(start, event.start), max(end, event.end)
        return dict(sorted(found.items(), key=lambda pair: pair[0].at))

    def transfers(self) -> Iterator[tuple[Event, Event]]:
        """Each send with its receive."""
        sends = {event.transfer: event for event in self.collected.events if event.kind is Kind.SEND}
        for event in self.collected.events:
            if event.kind is Kind.RECEIVE and event.transfer in sends:
                yield sends[event.transfer], event

    def align(self) -> None:
        """Data that seems to arrive before it left shows a clock's error. Corrects it, within its uncertainty."""
        collected = self.collected
        slack: dict[tuple[str, str], int] = {}
        for send, receive in self.transfers():
            pair, flight = (send.host, receive.host), receive.start - send.start
            slack[pair] = min(flight, slack.get(pair, flight))
        shifts: Counter[str] = Counter()
        for _ in collected.offsets:
            for (sender, receiver), flight in slack.items():
                most = collected.offsets[sender].uncertainty + collected.offsets[receiver].uncertainty + shifts[sender]
                shifts[receiver] = max(shifts[receiver], min(shifts[sender] - flight, most))
        for host, shift in shifts.items():
            offset = collected.offsets[host]
            collected.offsets[host] = offset._replace(
                ahead=offset.ahead - shift, uncertainty=offset.uncertainty + shift
            )
        # Another listener may hold the same events.
        collected.events = sorted((_shifted(event, shifts[event.host]) for event in collected.events), key=_order)
        self.start = min([self.start, *(event.start for event in collected.events[:1])])
        self.end = max([self.end, *(event.end for event in collected.events)])


def _shifted(event: Event, shift: int) -> Event:
    return (
        replace(event, ready=event.ready + shift, start=event.start + shift, end=event.end + shift) if shift else event
    )


def _order(event: Event) -> tuple[int, int]:
    return event.start, -event.end
