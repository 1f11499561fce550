"""SmolLM2-135M decodes with its layers on two daemons, against two of llama.cpp's RPC servers.

All share this machine's cores. tgd's traffic is encrypted, and llama.cpp's is not. llama_cpp.py has the method.
"""

from collections.abc import Iterator

from benchmarks.support.harness import Result
from benchmarks.support.llama_cpp import matches, smollm2
from benchmarks.support.workloads import FORMATS, prose


def measure(*formats: str) -> Iterator[Result]:
    for _, match in matches(map(smollm2, formats or FORMATS), hosts=2):
        yield match.decode("decode, 2 hosts", prose(8), 1.25, rounds=5, tokens=4)
