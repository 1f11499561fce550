"""The supervisor's event loop: sockets and descriptors, each with what to call when it is readable."""

from __future__ import annotations

import logging
from collections.abc import Callable

import zmq

from tgd.runtime.wire.sockets import Socket

log = logging.getLogger("tgd")


class EventLoop:
    def __init__(self) -> None:
        self._poller = zmq.Poller()
        self._handlers: dict[Socket | int, Callable[[], None]] = {}

    def watch(self, source: Socket | int, handler: Callable[[], None]) -> None:
        self._poller.register(source, zmq.POLLIN)
        self._handlers[source] = handler

    def forget(self, source: Socket | int) -> None:
        self._poller.unregister(source)
        del self._handlers[source]

    def turn(self, seconds: float) -> None:
        ready = [(source, self._handlers[source]) for source, _ in self._poller.poll(int(seconds * 1000))]
        for source, handler in ready:
            if self._handlers.get(source) is handler:  # an earlier one may have closed it, and opened another
                try:
                    handler()
                except Exception:  # one client's trouble must not end the others' sessions
                    log.exception("a message could not be handled")
