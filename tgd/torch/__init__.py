"""PyTorch on tgd's devices. Importing this adds the device `"tgd"`, and `"tgd:N"` is device N of the default cluster.

`torch.compile(model, backend="tgd")` needs no import.
"""

from tgd.torch import versions  # noqa: F401, I001. It comes first, as it refuses a PyTorch that the rest would fail on
from tgd.torch.device.dispatch import cpu_fallback
from tgd.torch.placement import distribute

__all__ = ["cpu_fallback", "distribute"]
