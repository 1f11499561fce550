"""SmolLM2-135M takes in 1,800 tokens and decodes 80 more, against llama.cpp. llama_cpp.py has the method.

Filling a cache takes long, so llama.cpp has only one setting of flash attention for each work: the faster in a trial.
"""

from collections.abc import Iterator

from benchmarks.support.harness import Result
from benchmarks.support.llama_cpp import matches, smollm2
from benchmarks.support.workloads import FORMATS, prose

LENGTH = 1800
PREFILL_FLASH, DECODE_FLASH = True, False


def measure(*formats: str) -> Iterator[Result]:
    for _, match in matches(map(smollm2, formats or FORMATS)):
        prompt = prose(LENGTH)
        yield match.prefill(prompt, 1.3, rounds=2, flash=[PREFILL_FLASH])
        yield match.decode(f"decode after {LENGTH:,}", prompt, 1.5, rounds=3, tokens=4, flash=[DECODE_FLASH])
