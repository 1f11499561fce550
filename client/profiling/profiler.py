"""`tgd.profile`, which records clusters for as long as a block runs."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tgd.client.cluster import Cluster
from tgd.client.cluster.events.spans import Span
from tgd.client.cluster.registry import registry
from tgd.client.profiling.summary import summarize
from tgd.client.profiling.tables import tabulate
from tgd.client.profiling.timeline import Timeline
from tgd.client.profiling.trace import write_trace
from tgd.runtime.errors import Error
from tgd.runtime.events import MAX_EVENTS
from tgd.runtime.files.atomic import draft_of


@contextlib.contextmanager
def profile(path: str | os.PathLike[str], *, summary: bool = True, limit: int = 1_000_000) -> Iterator[None]:
    """Writes a Chrome/Perfetto trace of the block, and prints a summary on standard error.

    The trace goes to `path`, and `tgd viz` opens it. `summary=False` prints nothing. Each host, and the client, keeps
    at most `limit` events. The end of the block waits for the work that the block has sent.

    On the main thread it records every open cluster. On another thread it records that thread's own clusters, or the
    ones that it uses by default if it has none.
    """
    if not 0 < operator.index(limit) <= MAX_EVENTS:
        raise ValueError(f"a profile's limit is from 1 to {MAX_EVENTS} events, not {limit}")
    path = Path(path).expanduser().resolve()
    # The trace takes the path's place, which must not happen to a pipe or a device.
    if (path.exists() and not path.is_file()) or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"cannot write a profile to {path}: it has to be a plain file, in a folder that exists")
    profiler = _Profiler(limit)
    try:
        profiler.start()
        yield
        profiler.may_wait = True
    finally:
        timeline = profiler.stop()
        facts = summarize(timeline)
        with draft_of(path) as file:
            write_trace(file, timeline, facts)
        if summary:
            print(tabulate(facts), file=sys.stderr)


class _Profiler:
    def __init__(self, limit: int) -> None:
        self.may_wait = False  # not after an error, nor for a cluster that is closing: a kernel may never end
        self._limit = limit
        self._timeline = Timeline()
        self._clusters: list[Cluster] = []
        self._thread = threading.current_thread()
        self._records_all = self._thread is threading.main_thread()

    def start(self) -> None:
        for cluster in registry.all() if self._records_all else registry.visible():
            self.on_open(cluster)
        registry.listeners.append(self)
        self._timeline.start = time.monotonic_ns()

    def stop(self) -> Timeline:
        timeline = self._timeline
        try:
            for cluster in self._clusters if self.may_wait else ():
                for connection in cluster._pool.connections:
                    with contextlib.suppress(Error):
                        cluster._pool.sync([connection], is_counted=False)
        finally:
            timeline.end = time.monotonic_ns()
            with contextlib.suppress(ValueError):
                registry.listeners.remove(self)
            for cluster in list(self._clusters):
                self.on_close(cluster)
        timeline.align()
        return timeline

    def on_open(self, cluster: Cluster) -> None:
        if not self._records_this_thread():
            return
        cluster._recorder.listen(self._timeline.collected, self._limit)
        self._clusters.append(cluster)
        self._timeline.devices |= dict.fromkeys(map(str, cluster.devices))

    def on_close(self, cluster: Cluster) -> None:
        if cluster in self._clusters:
            self._clusters.remove(cluster)
            cluster._recorder.leave(self._timeline.collected)

    def on_span(self, span: Span) -> None:
        if not (self._records_this_thread() or registry.default() in self._clusters):
            return
        if len(self._timeline.spans) < self._limit:
            self._timeline.spans.append(span._replace(origin="") if self.may_wait else span)  # that wait is ours
        else:
            self._timeline.collected.dropped["client"] += 1

    def _records_this_thread(self) -> bool:
        return self._records_all or threading.current_thread() is self._thread
