"""Llama 1 to 3, and the many models that take its name, such as SmolLM and TinyLlama."""

from __future__ import annotations

from tgd.models.layers.description import Description


class Llama(Description, kw_only=True):
    attention_bias: bool | None = False
    mlp_bias: bool | None = False

    def has_bias(self, part: str) -> bool:
        return bool(self.mlp_bias if part.startswith("mlp") else self.attention_bias)

    def slides(self, layer: int) -> bool:
        return False


FAMILIES = {"llama": Llama}
