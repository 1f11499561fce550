"""Which options kernels are compiled with: what the program opts in to, and what a search on the device has found."""
