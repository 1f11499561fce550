"""`tgd.jit`: captures a function's work as one graph, and replays it."""

from tgd.client.jit.function import jit
from tgd.client.jit.introspection import Sealed

__all__ = ["Sealed", "jit"]
