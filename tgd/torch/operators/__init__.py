"""PyTorch's operators in tgd's terms. The device and the compiler's back end both use these tables."""

import importlib

from tgd.torch.operators.table import COMPOSITIONS, LOWERINGS, REPLACEMENTS, TAKING_SLOTS

__all__ = ["COMPOSITIONS", "LOWERINGS", "REPLACEMENTS", "TAKING_SLOTS"]

_TOPICS = (
    "antialiasing complex_numbers ctc gradients indexing layers linalg pointwise random reductions selections shapes "
    "spatial special training"
)
for _topic in _TOPICS.split():
    importlib.import_module(f"{__name__}.{_topic}")
