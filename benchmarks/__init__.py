"""tgd beside its floors and peers. `python -m benchmarks` runs them all; docs/performance.md has the figures."""
