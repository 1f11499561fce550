"""Runs the benchmarks that are named, or all those for a CPU.

`core` stands for the benchmarks of the CPU back end's targets. One that compares formats of weights can be given one
of them, as in `decode:q4_0`. It prints a Markdown table, leaves that and a plot in build/, and fails if a target is
missed or a benchmark fails.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.support.harness import Result
from benchmarks.support.isolation import Failure, results_of
from benchmarks.support.machine import describe
from benchmarks.support.plot import plot
from benchmarks.support.rivals import left_out
from benchmarks.support.workloads import FORMATS

BY_FORMAT = {
    **dict.fromkeys(("decode", "prefill"), (*FORMATS, "Q4_K_M")),
    **dict.fromkeys(("long_context", "two_hosts"), tuple(FORMATS)),
    "billion": ("q4_0", "Q4_K_M", "Q6_K"),
    "serving": ("bf16", "q4_0"),
    "perplexity": ("q8_0", "q4_0", "Q4_K_M"),
}
CORE = (*BY_FORMAT, "mixture", "replay", "starting", "kernels", "onnx_models", "footprint")
OTHERS = (
    "transport",
    "compiler",
    "models",
    "language",
    "loading",
    "pytorch",
    "all_reduce",
    "many_hosts",
    "cost_model",
    "scaling",
    "growth",
    "profiling",
    "viewer",
    "slow_links",
    "over_links",
    "placement",
)
NAMES = (*CORE, *OTHERS)
OF_LANGUAGE_MODELS = (*BY_FORMAT, "mixture", "language", "loading", "cost_model", "over_links", "placement")
ON_REQUEST = ("gpu",)
# Their references run in the benchmark's own process.
WITH_HUGE_PAGES = ("kernels", "onnx_models", "compiler", "models", "language", "pytorch")

asked = [name for word in sys.argv[1:] or NAMES for name in (CORE if word == "core" else [word])]
with_formats = [f"{name}:{format}" for name, formats in BY_FORMAT.items() for format in formats]
if unknown := set(asked) - {*NAMES, *ON_REQUEST, *with_formats}:
    sys.exit(f"there is no benchmark {unknown.pop()!r}, only core, {', '.join(NAMES + ON_REQUEST)}")
results: defaultdict[str, list[Result]] = defaultdict(list)
lines, failures, durations = [], [], []
(folder := Path("build")).mkdir(exist_ok=True)


def report(line: str) -> None:
    print(line, flush=True)
    lines.append(line)
    (folder / "bench.md").write_text("\n".join(lines) + "\n")


report(f"{describe()}\n\n| Work | tgd | Reference | Ratio | Target |\n|---|---|---|---|---|")
for name in asked:
    start, (module, *arguments) = time.monotonic(), name.split(":")
    try:
        for result in results_of(
            f"benchmarks.{'language_models.' * (module in OF_LANGUAGE_MODELS)}{module}",
            arguments,
            has_huge_pages=module in WITH_HUGE_PAGES,
        ):
            results[module].append(result)
            report(f"| {' | '.join(result[:5])}{'' if result.is_met else ', **missed**'} |")
    except Failure as failure:
        failures.append(f"`{name}` **failed**: {failure}")
    durations.append(f"{name} {time.monotonic() - start:.0f}")
for note in (*failures, *(f"{rival} is left out: {reason}." for rival, reason in left_out().items())):
    report(f"\n{note}")
report(f"\nSeconds taken: {', '.join(durations)}.")
plot(results, folder / "bench.png")
missed = sum(not result.is_met for rows in results.values() for result in rows)
sys.exit(f"targets missed: {missed}; benchmarks failed: {len(failures)}" if missed or failures else 0)
