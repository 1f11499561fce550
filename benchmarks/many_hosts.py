"""What a data-parallel step costs as hosts are added, by counts and CPU time, since a few cores can show no speed-up.

Each host has the same rows whatever their number. The step is SGD on a network of three layers, with 3 MiB of weights.
A capture is timed as the client's CPU time, with the kernels in its cache on disk, so no fixed cost flatters the ratio.
"""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

import tgd
from benchmarks.support.harness import Result, at_most, daemons, duration
from tgd.bench.compute import training_step

WIDTH, ROWS, STEPS, TURNS = 512, 64, 10, 5
FEW, MANY, MOST = 4, 32, 64
GRADIENTS = 3 * WIDTH * WIDTH * 4  # bytes


class Costs(NamedTuple):
    capture: float
    bytes_sent: float  # to each host, for a capture and its first replay
    daemon: float  # seconds for a step
    messages: float  # from the client to each host, for a step
    peer_bytes: float  # from each host, for a step


def cpu_seconds(pids: list[int]) -> float:
    """Of the daemons, with their engines."""
    processes = [each for pid in pids for each in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True))]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def wait_until_idle(pids: list[int]) -> None:
    """Each daemon starts a spare engine after a client has connected."""
    before = 0.0
    for _ in range(20):
        if (now := cpu_seconds(pids)) - before < 0.5 + 0.03 * len(pids):
            return
        before = now
        time.sleep(1)


class Trial:
    """The step on some hosts, with what it has cost so far."""

    def __init__(self, cluster: tgd.Cluster, pids: list[int]) -> None:
        self._cluster, self._pids = cluster, pids
        self._turns: list[Costs] = []

    def take_turn(self) -> None:
        cluster, count = self._cluster, len(self._pids)
        cluster._caches.clear()
        step = training_step(cluster.devices, WIDTH, ROWS * count)
        before, start = cluster.stats(), time.thread_time()
        step()
        capture, size = time.thread_time() - start, (cluster.stats()["bytes_sent"] - before["bytes_sent"]) / count
        losses = [step() for _ in range(3)]
        before, start = cluster.stats(), cpu_seconds(self._pids)
        losses += [step() for _ in range(STEPS)]
        after, spent = cluster.stats(), cpu_seconds(self._pids) - start
        assert losses == sorted(losses, reverse=True)
        each = [(after[name] - before[name]) / count / STEPS for name in ("messages_sent", "peer_bytes")]
        self._turns.append(Costs(capture, size, spent / count / STEPS, *each))

    def costs(self) -> Costs:
        """The first turn sends the most bytes, but its times include filling the caches on disk."""
        first, *others = self._turns
        return Costs(*map(statistics.median, zip(*others)))._replace(bytes_sent=first.bytes_sent)


def costs_by_turns(*groups: dict[str, int]) -> list[Costs]:
    with contextlib.ExitStack() as stack:
        trials = []
        for hosts in groups:
            cluster = tgd.connect(*(f"{address}#0" for address in hosts), timeout=300, lease=600)
            trials.append(Trial(stack.enter_context(cluster), list(hosts.values())))
        for turn in range(TURNS + 1):
            for trial in trials:
                trial.take_turn()
            if not turn:
                wait_until_idle([pid for hosts in groups for pid in hosts.values()])
        return [trial.costs() for trial in trials]


def measure() -> Iterator[Result]:
    found = {}
    for count in (MANY, MOST):
        with daemons(FEW) as few, daemons(count) as many:
            found[FEW], found[count] = costs_by_turns(few, many)
        rows = (
            ("client's time to capture a data-parallel step", "capture", duration, 3),
            ("bytes from the client to each host", "bytes_sent", "{:,.0f}".format, 1.5),
            ("one daemon's CPU time for a step", "daemon", duration, 2.5),
            ("messages from the client to each host for a step", "messages", "{:.1f}".format, None),
        )
        for title, name, show, limit in rows:
            ours, theirs = getattr(found[count], name), getattr(found[FEW], name)
            figures = show(ours), f"{FEW} hosts: {show(theirs)}"
            yield at_most(f"{count} hosts, {title}", *figures, ours / theirs, limit if count == MANY else None)
    for count, each in sorted(found.items()):
        expected = 2 * (count - 1) / count * GRADIENTS
        figures = f"{each.peer_bytes:,.0f}", f"by the formula: {expected:,.0f}"
        yield at_most(f"{count} hosts, bytes that each sends in a step", *figures, each.peer_bytes / expected, 1.01)
