"""Timing by turns, daemons on loopback TCP, and peers in processes of their own."""

import contextlib
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tgd
from benchmarks.peers.turns import timed
from tgd.runtime.invitations import Invitations

TGD = [sys.executable, "-m", "tgd"]


class Result(NamedTuple):
    work: str
    ours: str
    reference: str
    figure: str
    target: str
    is_met: bool
    margin: float | None = None  # how many times better than its target it is, for the plot


def at_most(work: str, ours: str, reference: str, ratio: float, limit: float | None) -> Result:
    """For a ratio of times."""
    if limit is None:
        return Result(work, ours, reference, f"{ratio:.2f}×", "", True)
    return Result(work, ours, reference, f"{ratio:.2f}×", f"≤ {limit:g}×", ratio <= limit, limit / ratio)


def at_least(work: str, ours: str, reference: str, ratio: float, limit: float | None) -> Result:
    """For a ratio of speeds."""
    if limit is None:
        return Result(work, ours, reference, f"{ratio:.2f}×", "", True)
    return Result(work, ours, reference, f"{ratio:.2f}×", f"≥ {limit:g}×", ratio >= limit, ratio / limit)


def duration(seconds: float) -> str:
    if seconds < 0.01:
        return f"{seconds * 1e6:,.0f} µs"
    return f"{seconds * 1e3:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


class Elsewhere(NamedTuple):
    """A piece of work that a peer's process times for itself."""

    process: subprocess.Popen[str]
    name: str

    def times(self, repeats: int) -> list[float]:
        assert self.process.stdin and self.process.stdout
        if self.process.poll() is None:
            print(self.name, repeats, file=self.process.stdin, flush=True)
        is_ready = select.select([self.process.stdout], [], [], 120)[0]
        if not (is_ready and (answer := self.process.stdout.readline())):
            self.process.kill()
            raise SystemExit(f"a peer failed at {self.name}")
        return list(map(float, answer.split()))


def by_turns(*contenders: Callable[[], object] | Elsewhere, rounds: int, repeats: int = 1) -> list[float]:
    """The median seconds for a call of each. They take turns, since a machine's speed drifts."""
    times: list[list[float]] = [[] for _ in contenders]
    for number in range(rounds + 1):
        for contender, samples in zip(contenders, times):
            time.sleep(0.25)  # the last one's threads may still be spinning
            taken = contender.times(repeats) if isinstance(contender, Elsewhere) else timed(contender, repeats)
            samples += taken if number else []  # the first round compiles, and warms the caches
    return list(map(statistics.median, times))


@contextlib.contextmanager
def peer(name: str, *args: str, prefix: Sequence[str] = (), **environment: str) -> Iterator[Callable[[str], Elsewhere]]:
    """Starts a script of benchmarks/peers, and gives its pieces of work by name."""
    command = [*prefix, sys.executable, str(Path(__file__).parent / "peers" / f"{name}.py"), *args]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        yield lambda work: Elsewhere(process, work)


@contextlib.contextmanager
def daemons(
    hosts: int, is_pinned: bool = False, is_encrypted: bool = False, kind: str = "cpu"
) -> Iterator[dict[str, int]]:
    """Their addresses and process ids."""
    command = [*TGD, "serve", "--listen", "127.0.0.1:0", "--devices", kind, "--cache-size", "0", "--drain", "0"]
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        token = f"/{Invitations(Path(home)).invite('bench').reveal()}" if is_encrypted else ""
        started = {}
        for number in range(hosts):
            pin = ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[number])] if is_pinned else []
            daemon = subprocess.Popen(
                pin + command + ["--insecure"] * (not is_encrypted),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"TGD_HOME": home},
            )
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)
            assert daemon.stdout
            if not (line := daemon.stdout.readline()):
                raise SystemExit("a daemon did not start: run `tgd serve` to see why")
            started[line.split()[-1] + token] = daemon.pid
        yield started


@contextlib.contextmanager
def tcp_cluster(
    hosts: int, is_pinned: bool = False, is_encrypted: bool = False, kind: str = "cpu"
) -> Iterator[tgd.Cluster]:
    with (
        daemons(hosts, is_pinned, is_encrypted, kind) as addresses,
        tgd.connect(*(f"{address}#0" for address in addresses)) as cluster,
    ):
        time.sleep(3)  # each starts a spare engine now
        yield cluster
