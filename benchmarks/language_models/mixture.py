"""A mixture of experts with random weights, on one host, against llama.cpp. llama_cpp.py has the method."""

from collections.abc import Iterator

from benchmarks.support.harness import Result
from benchmarks.support.llama_cpp import matches, random_mixture
from benchmarks.support.workloads import prose


def measure() -> Iterator[Result]:
    for _, match in matches(make() for make in [random_mixture]):  # no file is written if llama.cpp is left out
        yield match.decode("decode", prose(8), 1, rounds=3, tokens=3)
        yield match.prefill(prose(128), None, rounds=2)
