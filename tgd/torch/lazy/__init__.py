"""How operations on PyTorch's tensors are recorded, and then compiled and run together."""
