"""What PEFT calls a model's modules, and the tensors in an adapter's file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from tgd.models.decoder import Decoder
from tgd.models.weights import HEAD

PREFIX = "base_model.model."
FACTORS = ".lora_A.weight", ".lora_B.weight"

_TEXT_PART = "model.language_model."  # of a model that also takes images
_IN_TRANSFORMERS_4 = {"language_model.model.": _TEXT_PART, "language_model.lm_head.": "lm_head."}


def is_text_part(config: Mapping[str, Any]) -> bool:
    """Whether tgd runs only a part of the model that this config.json describes."""
    return isinstance(config.get("text_config"), dict)


def peft_name(model: Decoder, name: str) -> str:
    """Of the module or the weight that has this name in tgd."""
    is_nested = is_text_part(model.origin.config) and name.startswith("model.")
    return _TEXT_PART + name.removeprefix("model.") if is_nested else name


def own_name(name: str) -> str:
    """The reverse of `peft_name`. A layer that has an adapter keeps its own weights in `base_layer`."""
    return name.replace(_TEXT_PART, "model.", 1).replace(".base_layer.", ".")


def name_in_file(key: str) -> str:
    """The name in PEFT of the tensor that a file holds under this key."""
    name = key.removeprefix(PREFIX)
    old = next((old for old in _IN_TRANSFORMERS_4 if name.startswith(old)), None)
    return _IN_TRANSFORMERS_4[old] + name.removeprefix(old) if old else name


def weight_names(model: Decoder) -> set[str]:
    """In tgd. The first expert of a layer stands for them all, since a large mixture has tens of thousands."""
    stored = ((name for name, _ in part.stored()) for part in model.parts())
    return {HEAD}.union(*(takewhile(lambda name: not re.search(r"\.experts\.[1-9]", name), each) for each in stored))


def modules_of(model: Decoder) -> set[str]:
    """Those that have weights, by their names in PEFT."""
    return {peft_name(model, name.rpartition(".")[0]) for name in weight_names(model)}
