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
from typing import NamedTuple, Protocol

import tgd
from benchmarks.peers.turns import timed
from benchmarks.support.machine import HUGE_PAGES
from tgd.runtime import settings
from tgd.runtime.keys.invitations import Invitations

TGD = [sys.executable, "-m", "tgd"]
SPARE_SECONDS = 3  # after a client connects, a daemon has its next spare engine ready within this time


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


class SelfTimed(Protocol):
    def times(self, repeats: int) -> list[float]: ...


class Elsewhere(NamedTuple):
    """A piece of work that a peer's process times for itself."""

    process: subprocess.Popen[str]
    name: str

    def times(self, repeats: int) -> list[float]:
        return self.ask(f"{self.name} {repeats}")

    def ask(self, request: str) -> list[float]:
        assert self.process.stdin and self.process.stdout
        if self.process.poll() is None:
            print(request, file=self.process.stdin, flush=True)
        is_ready = select.select([self.process.stdout], [], [], 120)[0]
        if not (is_ready and (answer := self.process.stdout.readline())):
            self.process.kill()
            raise SystemExit(f"a peer failed at {self.name}")
        return list(map(float, answer.split()))


def by_turns(
    *contenders: Callable[[], object] | SelfTimed, rounds: int, repeats: int = 1, lead_in: int = 0
) -> list[float]:
    """The median seconds for a call of each. They take turns, since a machine's speed drifts.

    A turn has `lead_in` calls that do not count, and then `repeats` that do.
    """
    times: list[list[float]] = [[] for _ in contenders]
    calls = lead_in + repeats
    for number in range(rounds + 1):
        for contender, samples in zip(contenders, times):
            time.sleep(0.25)  # the last one's threads may still be spinning
            taken = timed(contender, calls) if callable(contender) else contender.times(calls)
            samples += taken[lead_in:] if number else []  # the first round compiles, and warms the caches
    return list(map(statistics.median, times))


@contextlib.contextmanager
def peer(name: str, *args: str, prefix: Sequence[str] = (), **environment: str) -> Iterator[Callable[[str], Elsewhere]]:
    """Starts a script of benchmarks/peers with huge pages, and gives its pieces of work by name."""
    command = [*prefix, sys.executable, str(Path(__file__).parents[1] / "peers" / f"{name}.py"), *args]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | HUGE_PAGES | environment
    ) as process:
        yield lambda work: Elsewhere(process, work)


@contextlib.contextmanager
def daemons(
    hosts: int, is_pinned: bool = False, is_encrypted: bool = True, kind: str = "cpu", flags: Sequence[str] = ()
) -> Iterator[dict[str, int]]:
    """Their addresses and process ids. They have keys of their own, and the user's caches."""
    command = [*TGD, "serve", "--listen", "127.0.0.1:0", "--devices", kind, "--drain", "0", *flags]
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        settings.cache().mkdir(parents=True, exist_ok=True)
        Path(home, "cache").symlink_to(settings.cache())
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
    hosts: int, is_pinned: bool = False, is_encrypted: bool = True, kind: str = "cpu"
) -> Iterator[tgd.Cluster]:
    with (
        daemons(hosts, is_pinned, is_encrypted, kind) as addresses,
        tgd.connect(*(f"{address}#0" for address in addresses)) as cluster,
    ):
        time.sleep(SPARE_SECONDS)
        yield cluster
