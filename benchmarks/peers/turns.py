"""A peer's side of `harness.peer`: it reads the name of some work and a count, and prints the time of each run."""

import sys
import time
from collections.abc import Callable, Mapping


def take_turns(works: Mapping[str, Callable[[], object]]) -> None:
    for name, repeats in map(str.split, sys.stdin):
        samples = []
        for _ in range(int(repeats)):
            start = time.perf_counter()
            works[name]()
            samples.append(time.perf_counter() - start)
        print(*samples, flush=True)
