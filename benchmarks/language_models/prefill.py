"""SmolLM2-135M takes in a prompt of 128 tokens on one host, against llama.cpp. llama_cpp.py has the method."""

from collections.abc import Iterator

from benchmarks.support.harness import Result
from benchmarks.support.llama_cpp import matches, smollm2
from benchmarks.support.workloads import FORMATS, prose


def measure(*formats: str) -> Iterator[Result]:
    for _, match in matches(map(smollm2, formats or FORMATS)):
        yield match.prefill(prose(128), 1.1, rounds=5)
