"""The benchmarks of language models."""
