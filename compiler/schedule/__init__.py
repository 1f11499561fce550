"""From a graph of tensors to kernels and copies, in order, on planned buffers."""
