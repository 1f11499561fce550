"""What the loader asks of a model's config, whatever the model's family."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from msgspec import Struct

from tgd.models.decoder import Decoder
from tgd.models.matrices import Matrix
from tgd.models.weights import HEAD, Count, Home, read_config


class Family(Struct, kw_only=True):
    """A config.json. A subclass has a field for each key that it reads, with the default that transformers has."""

    prefix: ClassVar[str]  # of the names of all weights but the output layer. A checkpoint may leave it out
    embedding: ClassVar[str]

    vocab_size: Count
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Self:
        return read_config(settings, cls)

    @property
    def layers(self) -> int:
        raise NotImplementedError

    @property
    def context(self) -> int:
        raise NotImplementedError

    def build(self, tensors: Mapping[str, Matrix], front: Home, homes: Sequence[Home]) -> Decoder:
        """The model, with its embedding and output layer on `front`, and a block on each of `homes`."""
        raise NotImplementedError

    def inputs_axis(self, name: str) -> int | None:
        """Of the stored matrix of this name, if it is one to quantise."""
        return 1

    def own_name(self, name: str) -> str:
        """The name that the layers have for a stored weight."""
        return name

    def role(self, name: str) -> Literal["embedding", "head"] | None:
        """Which of the two matrices that may be tied has this stored name."""
        name = self.own_name(name).removeprefix(self.prefix)
        return "embedding" if name == self.embedding else "head" if name == HEAD else None
