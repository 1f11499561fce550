"""Kernels in the IR for what fusion cannot make. They serve any shape, and take their tiles from a device's Target."""
