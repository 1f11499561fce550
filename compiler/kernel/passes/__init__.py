"""The passes between a kernel's options and its source. `kernel/pipeline.py` has their order."""
