"""Generating for many requests at once: the scheduler, the paged KV cache, and a service that outlives a host."""
