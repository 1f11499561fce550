"""This machine's CPU, with kernels in C that are built here and run by a pool of threads."""

from tgd.runtime.backends.cpu.processor import ADVICE, discover, open_devices, self_test

__all__ = ["ADVICE", "discover", "open_devices", "self_test"]
