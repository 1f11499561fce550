"""Which options this process compiles kernels with: what it opts in to, and what a search on the device has found."""
