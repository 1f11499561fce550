"""The client library: clusters and schedules below, tensors and jit on top."""
