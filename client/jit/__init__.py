"""`tgd.jit`: captures a function's work as one graph, and replays it."""

from tgd.client.jit.function import jit

__all__ = ["jit"]
