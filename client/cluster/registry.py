"""Which clusters are open, and which of them is the default for the calling thread or task."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from tgd.client.cluster.cluster import Cluster
    from tgd.client.cluster.events.spans import Span

_OWN: ContextVar[tuple[Cluster, ...]] = ContextVar("clusters", default=())  # the oldest first; some may have closed


class Listener(Protocol):
    """A running profile. Each method is called on the thread where the thing happens."""

    def on_open(self, cluster: Cluster) -> None: ...
    def on_close(self, cluster: Cluster) -> None: ...
    def on_span(self, span: Span) -> None: ...


class Registry:
    """The default cluster is a context variable. The registry answers for a context that has none.

    A new thread starts with an empty context, and yet has to find the cluster that its program has opened.
    """

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._openers: dict[Cluster, threading.Thread] = {}  # the oldest first
        self._starting = threading.RLock()  # a signal handler may need the default too

    def __contains__(self, cluster: Cluster) -> bool:
        return cluster in self._openers

    def all(self) -> list[Cluster]:
        """The open clusters of all threads, the oldest first."""
        return list(self._openers)

    def visible(self) -> list[Cluster]:
        """The clusters of the calling context, or else of the thread that it follows. The last is the default."""
        if own := self.own():
            return own
        openers = self._openers.copy()
        for thread in (threading.current_thread(), threading.main_thread(), *openers.values()):
            if clusters := [cluster for cluster, opener in openers.items() if opener is thread]:
                return clusters
        return []

    def default(self) -> Cluster | None:
        """The cluster for a tensor that names no device, or None if no cluster is open."""
        if (own := _OWN.get()) and own[-1] in self._openers:
            return own[-1]
        return visible[-1] if (visible := self.visible()) else None

    def owner(self) -> threading.Thread:
        """The thread that opened the default cluster, or the main thread if no cluster is open."""
        return self._openers.get(self.default()) or threading.main_thread()  # type: ignore[arg-type]

    def owners(self) -> set[threading.Thread]:
        """The threads that have opened the open clusters."""
        return set(self._openers.copy().values())

    def default_or(self, start: Callable[[], Cluster]) -> Cluster:
        """The default. With none, `start` opens one, which belongs to the program and not to the calling thread."""
        if cluster := self.default():
            return cluster
        with self._starting:
            if not (cluster := self.default()):
                self._openers[cluster := start()] = threading.main_thread()
                _OWN.set(())
            return cluster

    def add(self, cluster: Cluster) -> None:
        self._openers[cluster] = threading.current_thread()
        self.adopt(cluster)

    def adopt(self, cluster: Cluster) -> None:
        """Makes a cluster the calling context's default, unless it is among that context's clusters already."""
        if cluster not in (own := self.own()):
            _OWN.set((*own, cluster))

    def remove(self, cluster: Cluster) -> bool:
        """Returns whether the cluster was open. Of several threads that close it, only one is told so."""
        was_open = self._openers.pop(cluster, None) is not None
        _OWN.set(tuple(self.own()))
        return was_open

    def own(self) -> list[Cluster]:
        """The open clusters that the calling context has opened or entered."""
        return [cluster for cluster in _OWN.get() if cluster in self._openers]


registry = Registry()
