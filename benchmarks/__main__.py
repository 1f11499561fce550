"""Runs the benchmarks that are named, or all, and prints a Markdown table. It fails if a target is missed."""

import importlib
import sys

NAMES = ("replay", "matmul", "language", "quantized", "profiling", "scaling", "growth")

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"there is no benchmark {unknown.pop()!r}, only {', '.join(NAMES)}")
print("| Work | tgd | Reference | Ratio | Target |\n|---|---|---|---|---|")
missed = 0
for name in sys.argv[1:] or NAMES:
    for *cells, is_met in importlib.import_module(f"benchmarks.{name}").measure():
        print(f"| {' | '.join(cells)}{'' if is_met else ', MISSED'} |", flush=True)
        missed += not is_met
sys.exit(f"{missed} targets were missed" if missed else 0)
