"""A peer's side of `harness.peer`: it reads the name of some work and a count, and prints the time of each run."""

import sys
import time
from collections.abc import Callable, Mapping


def timed(work: Callable[[], object], repeats: int) -> list[float]:
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return samples


def take_turns(works: Mapping[str, Callable[[], object]]) -> None:
    for name, repeats in map(str.split, sys.stdin):
        print(*timed(works[name], int(repeats)), flush=True)
