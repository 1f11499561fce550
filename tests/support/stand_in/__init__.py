"""A stand-in for NVIDIA's driver, which the real bindings load as libcuda.so.1. It runs CUDA C on the CPU.

`python -m support.stand_in FOLDER` builds the library there. A process finds it through LD_LIBRARY_PATH, and needs
tests/ on its PYTHONPATH.
"""
