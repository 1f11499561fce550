"""A Llama of a billion random weights in three formats, on one host, against llama.cpp. llama_cpp.py has the method."""

from collections.abc import Iterator

from benchmarks.support.harness import Result
from benchmarks.support.llama_cpp import matches, random_llama
from benchmarks.support.workloads import prose


def measure(*formats: str) -> Iterator[Result]:
    for _, match in matches(map(random_llama, formats or ("q4_0", "Q4_K_M", "Q6_K"))):
        yield match.decode("decode", prose(8), 1, rounds=3, tokens=3)
        yield match.prefill(prose(128), 1, rounds=2)
