"""A stand-in for NVIDIA's driver and for cuBLASLt, which tgd loads as it would those. It runs CUDA C on the CPU.

`python -m support.stand_in FOLDER` builds the libraries there. A process finds them through LD_LIBRARY_PATH, and needs
tests/ on its PYTHONPATH. STAND_IN_SOURCES names a folder for the source of each cubin. STAND_IN_CALLS may name a file
in which to list the calls, and STAND_IN_REFUSES a function that is to fail.
"""
