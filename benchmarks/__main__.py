"""Runs the benchmarks that are named, or all those for a CPU.

It prints a Markdown table, leaves that and a plot in build/, and fails if a target is missed.
"""

import importlib
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.plot import plot
from benchmarks.rivals import left_out

NAMES = (
    "replay",
    "transport",
    "kernels",
    "compiler",
    "models",
    "language",
    "llama_cpp",
    "quantized",
    "scaling",
    "starting",
    "growth",
    "profiling",
    "viewer",
)
ON_REQUEST = ("gpu",)

if unknown := set(sys.argv[1:]) - {*NAMES, *ON_REQUEST}:
    sys.exit(f"there is no benchmark {unknown.pop()!r}, only {', '.join(NAMES + ON_REQUEST)}")
results, lines = defaultdict(list), ["| Work | tgd | Reference | Ratio | Target |\n|---|---|---|---|---|"]
print(lines[0])
for name in sys.argv[1:] or NAMES:
    for result in importlib.import_module(f"benchmarks.{name}").measure():
        results[name].append(result)
        lines.append(f"| {' | '.join(result[:5])}{'' if result.is_met else ', **missed**'} |")
        print(lines[-1], flush=True)
for rival, reason in left_out().items():
    lines.append(f"\n{rival} is left out: {reason}.")
    print(lines[-1])
(folder := Path("build")).mkdir(exist_ok=True)
(folder / "bench.md").write_text("\n".join(lines) + "\n")
plot(results, folder / "bench.png")
missed = sum(not result.is_met for rows in results.values() for result in rows)
sys.exit(f"{missed} targets were missed" if missed else 0)
