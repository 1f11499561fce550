"""TGD_DEBUG: a line on standard error for each kernel and copy, a moment after it has run."""

from __future__ import annotations

import sys
import threading

from tgd.client.cluster.events.host_names import short_names, shortened
from tgd.client.cluster.events.recorder import Collected, Event, EventRecorder
from tgd.runtime.devices import format_bytes
from tgd.runtime.events import Kind
from tgd.runtime.sources import kernel_source

_PAUSE = 0.1
_CAPACITY = 1 << 20


class DebugPrinter:
    def __init__(self, recorder: EventRecorder, level: int) -> None:
        self._recorder = recorder
        self._level = level
        self._collected = Collected()
        self._shown: set[str] = set()
        self._stop = threading.Event()
        recorder.listen(self._collected, _CAPACITY)
        self._thread = threading.Thread(target=self._run, name="tgd debug", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        self._recorder.leave(self._collected)
        self._print()

    def _run(self) -> None:
        while not self._stop.wait(_PAUSE):
            self._recorder.collect()
            self._print()

    def _print(self) -> None:
        events = self._collected.events
        taken = sorted(events, key=lambda event: event.start)
        del events[: len(taken)]
        hosts = short_names(self._collected.offsets)
        for event in taken:
            if event.kind is not Kind.MEMORY:
                if self._level > 1 and event.source and event.name not in self._shown:
                    self._shown.add(event.name)
                    print(kernel_source(event.source, event.name), file=sys.stderr)
                print(_line(event, hosts), file=sys.stderr)


def _line(event: Event, hosts: dict[str, str]) -> str:
    span = max(event.end - event.start, 1)
    rates = f"{event.operations / span:7.1f} GFLOP/s" if event.source else f"{format_bytes(event.bytes):>15}"
    figures = "" if event.kind is Kind.BUILD else f"{rates} {event.bytes / span:6.1f} GB/s"
    device, name = shortened(event.device, hosts), shortened(event.name, hosts)
    return f"{device} {name:40} {span / 1000:10.1f} us {figures}  {event.origin}".rstrip()
