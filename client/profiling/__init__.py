"""`tgd.profile`: one timeline of the client and all of its hosts."""

from tgd.client.profiling.profiler import profile

__all__ = ["profile"]
