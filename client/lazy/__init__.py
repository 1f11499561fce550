"""Lazy values: graphs of nodes over buffers, and how they come to be computed. Tensors are built on this."""
