"""The architectures of language models."""
