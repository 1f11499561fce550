"""What every source of models gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tgd.client.cluster import Device
from tgd.models.families import Family
from tgd.models.matrices import Matrix
from tgd.models.progress import Report
from tgd.runtime.errors import FormatError


class Vocabulary(NamedTuple):
    encode: Callable[[str, bool], list[int]]  # a text, and whether to add the tokens that start and end one
    decode: Callable[[list[int]], str]  # it leaves out special tokens
    special_tokens: dict[str, str]  # by names such as "bos_token"
    as_json: Callable[[], str]  # what its tokenizer.json would hold
    tidies_spaces: bool = False  # whether those before punctuation are to go from decoded text


class Source(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @staticmethod
    def claims(name: str) -> bool:
        """Whether a model that a user calls by this name is of this kind."""
        return False

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """What its config.json would hold."""

    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """What its generation_config.json would hold."""

    @abstractmethod
    def download(self) -> None:
        """Gets the weights to this machine, if they are not on it."""

    @abstractmethod
    def tensors(self, family: Family, device: Device, quantize: str | None, report: Report) -> Mapping[str, Matrix]:
        """The weights, by transformers' names and still in their files. It unties the head of a model that has one."""

    @abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @abstractmethod
    def chat_template(self, names: Sequence[str]) -> str | None:
        """The first that has one of these names. The last name is "default"."""

    @abstractmethod
    def tokenizer_files(self) -> dict[str, bytes]:
        """Those from which transformers would load the tokenizer and the chat templates, by name."""

    def stop_tokens(self) -> set[int]:
        given = self.generation_config().get("eos_token_id")
        ids = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(token, int) for token in ids):
            raise FormatError(f"the generation config of {self.name} is damaged: eos_token_id is {given}")
        return set(ids)
