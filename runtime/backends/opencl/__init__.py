"""Any OpenCL 1.2 device, through pyopencl."""

from tgd.runtime.backends.opencl.platforms import ADVICE, discover, open_devices, self_test

__all__ = ["ADVICE", "discover", "open_devices", "self_test"]
