"""Timing by turns, and daemons on loopback TCP."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tgd


class Result(NamedTuple):
    work: str
    ours: str
    reference: str
    figure: str
    target: str
    is_met: bool


def by_turns(*contenders: Callable[[], object], rounds: int, repeats: int = 1) -> list[float]:
    """The median seconds for a call of each. They take turns, since a machine's speed drifts."""
    times: list[list[float]] = [[] for _ in contenders]
    for number in range(rounds + 1):
        for contender, samples in zip(contenders, times):
            time.sleep(0.25)  # the last one's threads may still be spinning
            for _ in range(repeats):
                start = time.perf_counter()
                contender()
                if number:  # the first round compiles, and warms the caches
                    samples.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


@contextlib.contextmanager
def tcp_cluster(hosts: int, is_pinned: bool = False) -> Iterator[tgd.Cluster]:
    command = [sys.executable, "-m", "tgd", "serve", "--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1"]
    with contextlib.ExitStack() as stack:
        addresses = []
        for number in range(hosts):
            pin = ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[number])] if is_pinned else []
            daemon = subprocess.Popen(pin + command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)
            assert daemon.stdout
            if not (line := daemon.stdout.readline()):
                raise SystemExit("a daemon did not start: run `tgd serve` to see why")
            addresses.append(line.split()[-1])
        yield stack.enter_context(tgd.connect(*addresses))
