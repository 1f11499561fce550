"""SmolLM2-135M decodes 240 tokens after a short prompt on one host, against llama.cpp. llama_cpp.py has the method."""

from collections.abc import Iterator

from benchmarks.support.harness import Result
from benchmarks.support.llama_cpp import matches, smollm2
from benchmarks.support.workloads import prose

TARGETS = {"bf16": 1.1, "q8_0": 1.15, "q4_0": 1.25, "Q4_K_M": 1.15}


def measure(*formats: str) -> Iterator[Result]:
    for format, match in matches(map(smollm2, formats or TARGETS)):
        yield match.decode("decode", prose(8), TARGETS[format], rounds=5)
