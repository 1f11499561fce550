"""The architectures of language models. Each file here names those that it describes in its `FAMILIES`."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

from tgd.models.layers.family import Family
from tgd.models.weights import unusable
from tgd.runtime.errors import FormatError

__all__ = ["FAMILIES", "Family", "read_family"]

FAMILIES: dict[str, type[Family]] = {
    model_type: family
    for module in pkgutil.iter_modules(__path__)
    for model_type, family in importlib.import_module(f"{__name__}.{module.name}").FAMILIES.items()
}


def read_family(settings: dict[str, Any], name: str) -> Family:
    """From the config.json of the model of this name."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise FormatError(f"{name} is a model of type {kind!r}; tgd runs {', '.join(FAMILIES)}")
    if settings.get("quantization_config"):
        raise FormatError(f"{name} is quantised, and tgd reads weights in float32, float16 or bfloat16")
    for key in ("per_layer_config", "configuration_files"):
        if settings.get(key):
            raise unusable(f"tgd cannot follow its {key}")
    if settings.get("is_causal") is False:
        raise unusable("is_causal is false, and tgd's attention is causal")
    return FAMILIES[kind].read(settings)
