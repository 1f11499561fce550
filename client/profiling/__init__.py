"""`tgd.profile`: one timeline of the client and all of its hosts."""

from tgd.client.profiling.session import profile

__all__ = ["profile"]
