"""PyTorch on tgd's devices. Importing this adds the device `"tgd"`, and `"tgd:N"` is device N of the default cluster.

`torch.compile(model, backend="tgd")` needs no import.
"""

# The first refuses a PyTorch that the rest would fail on, and the second adds the device.
from tgd.torch import versions  # noqa: I001, F401
from tgd.torch import device  # noqa: F401
from tgd.torch.device.dispatch import cpu_fallback
from tgd.torch.placement import distribute

__all__ = ["cpu_fallback", "distribute"]
