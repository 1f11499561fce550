"""OpenCL devices, through pyopencl. Only engines and the probe import this, so a client needs no driver."""
