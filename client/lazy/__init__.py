"""Lazy values: graphs of UOps over buffers, and how they come to be computed. Tensors are built on this."""
