"""NVIDIA's GPUs through their own driver, with kernels in CUDA C that NVRTC builds, and replays as CUDA graphs."""

from tgd.runtime.backends.cuda.cards import ADVICE, discover, open_devices, self_test

__all__ = ["ADVICE", "discover", "open_devices", "self_test"]
