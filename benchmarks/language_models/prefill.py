"""SmolLM2-135M takes in a prompt of 128 tokens on one host, against llama.cpp. llama_cpp.py has the method."""

from collections.abc import Iterator

from benchmarks.support.harness import Result
from benchmarks.support.llama_cpp import matches, smollm2
from benchmarks.support.workloads import prose

TARGETS = {"bf16": 1.1, "q8_0": 1.1, "q4_0": 1.1, "Q4_K_M": 1}


def measure(*formats: str) -> Iterator[Result]:
    for format, match in matches(map(smollm2, formats or TARGETS)):
        yield match.prefill(prose(128), TARGETS[format], rounds=5)
