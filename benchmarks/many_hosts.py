"""What a data-parallel step costs as hosts are added, by counts and CPU time, since a few cores can show no speed-up.

Each host has the same rows whatever their number. The step is SGD on a network of three layers, with 3 MiB of weights.
A capture is timed as the client's CPU time, with the kernels in its cache on disk, so no fixed cost flatters the ratio.
"""

import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

import tgd
from benchmarks.support.harness import Result, at_most, daemons, duration
from tgd.bench.compute import training_step

WIDTH, ROWS, STEPS = 512, 64, 20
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


def costs(hosts: dict[str, int]) -> Costs:
    count, pids = len(hosts), list(hosts.values())
    with tgd.connect(*(f"{address}#0" for address in hosts), timeout=300, lease=600) as cluster:
        captures, sizes = [], []
        for _ in range(4):  # the first fills the cache on disk
            cluster._caches.clear()
            step = training_step(cluster.devices, WIDTH, ROWS * count)
            before, start = cluster.stats(), time.thread_time()
            step()
            captures.append(time.thread_time() - start)
            sizes.append((cluster.stats()["bytes_sent"] - before["bytes_sent"]) / count)
        losses = [step() for _ in range(3)]
        wait_until_idle(pids)
        before, start = cluster.stats(), cpu_seconds(pids)
        losses += [step() for _ in range(STEPS)]
        after, spent = cluster.stats(), cpu_seconds(pids) - start
    assert losses == sorted(losses, reverse=True)
    each = [(after[name] - before[name]) / count / STEPS for name in ("messages_sent", "peer_bytes")]
    return Costs(statistics.median(captures[1:]), sizes[0], spent / count / STEPS, *each)


def measure(*counts: str) -> Iterator[Result]:
    few, *others = map(int, counts or (FEW, MANY, MOST))
    with daemons(max(others)) as started:
        found = {count: costs(dict(list(started.items())[:count])) for count in (few, *others)}
    base = found[few]
    for count in others:
        rows = (
            ("client's time to capture a data-parallel step", "capture", duration, 3),
            ("bytes from the client to each host", "bytes_sent", "{:,.0f}".format, 1.5),
            ("one daemon's CPU time for a step", "daemon", duration, 2.5),
            ("messages from the client to each host for a step", "messages", "{:.1f}".format, None),
        )
        for title, name, show, limit in rows:
            ours, theirs = getattr(found[count], name), getattr(base, name)
            figures = show(ours), f"{few} hosts: {show(theirs)}"
            yield at_most(f"{count} hosts, {title}", *figures, ours / theirs, limit if count == MANY else None)
    for count, each in found.items():
        expected = 2 * (count - 1) / count * GRADIENTS
        figures = f"{each.peer_bytes:,.0f}", f"by the formula: {expected:,.0f}"
        yield at_most(f"{count} hosts, bytes that each sends in a step", *figures, each.peer_bytes / expected, 1.01)
