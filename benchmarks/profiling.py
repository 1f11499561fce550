"""What a profile costs SmolLM2's decoding on two hosts."""

import statistics
import tempfile
import time
from collections.abc import Iterator

import tgd
from benchmarks.support.harness import Result, tcp_cluster
from benchmarks.support.workloads import MODEL

ROUNDS, TOKENS = 11, 32


def measure() -> Iterator[Result]:
    with tcp_cluster(2), tempfile.TemporaryDirectory() as folder:
        generator = tgd.models.Generator(tgd.models.load(MODEL))

        def decode() -> float:
            stream = generator.generate([1, 2, 3], TOKENS + 4)
            next(stream), next(stream)
            start = time.perf_counter()
            for _ in range(TOKENS):
                next(stream)
            rate = TOKENS / (time.perf_counter() - start)
            list(stream)
            return rate

        decode()
        plain, profiled = [], []
        for _ in range(ROUNDS):
            plain.append(decode())
            with tgd.profile(f"{folder}/trace.json", summary=False):  # writing the trace is not timed
                profiled.append(decode())
    cost = statistics.median(fast / slow for fast, slow in zip(plain, profiled)) - 1
    figures = f"{statistics.median(profiled):.1f} tok/s", f"without: {statistics.median(plain):.1f} tok/s"
    yield Result("SmolLM2-135M decode under a profile", *figures, f"{cost:+.1%} time", "< 5%", cost < 0.05)
