"""A GGUF model as a source."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tgd.client.cluster import Device
from tgd.models.families import Family
from tgd.models.matrices import Matrix
from tgd.models.progress import Report
from tgd.models.sources.gguf.config import read_config, read_generation_config
from tgd.models.sources.gguf.header import MAGIC, Entry
from tgd.models.sources.gguf.shards import download, read_shards
from tgd.models.sources.gguf.tensors import named_entries, read_tensors
from tgd.models.sources.gguf.tokens import chat_templates, read_tokens
from tgd.models.sources.interface import Source, Vocabulary
from tgd.runtime.errors import FormatError


class GGUF(Source):
    """It is named by its file, by the first of its shards, or as `owner/repo:Q4_K_M`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        path = Path(name).expanduser()
        if not path.is_file():
            repository, _, tag = name.rpartition(":")
            if not (repository and tag):
                raise FormatError(f"there is no file {name}")
            path = download(repository, tag)
        self._metadata, self._entries = read_shards(path)

    @staticmethod
    def claims(name: str) -> bool:
        """Some programs keep these files under names with no suffix."""
        path = Path(name).expanduser()
        if path.is_file() and path.suffix.lower() != ".gguf":
            with contextlib.suppress(OSError), path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
            return False
        return not path.is_dir() and (path.suffix.lower() == ".gguf" or ":" in name)

    def config(self) -> dict[str, Any]:
        return copy.deepcopy(self._model[0])

    def generation_config(self) -> dict[str, Any]:
        return read_generation_config(self._metadata)

    def download(self) -> None:
        """They came with the header."""

    def tensors(self, family: Family, device: Device, quantize: str | None, report: Report) -> dict[str, Matrix]:
        if quantize:
            raise ValueError(
                f"quantize is for safetensors. {self.name} is GGUF, whose weights are used as they are stored: "
                f"take a file in {quantize.upper()}"
            )
        config, entries = self._model
        return read_tensors(entries, config, device)

    def vocabulary(self) -> Vocabulary:
        if (tokens := read_tokens(self._metadata)) is None:
            raise FormatError(f"{self.name} has no tokenizer")
        return tokens.vocabulary()

    def chat_template(self, names: Sequence[str]) -> str | None:
        return next(filter(None, map(chat_templates(self._metadata).get, names)), None)

    def tokenizer_files(self) -> dict[str, bytes]:
        return tokens.files() if (tokens := read_tokens(self._metadata)) else {}

    @cached_property
    def _model(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        """Not read at once, since the tokenizer of a model that tgd cannot run is still of use."""
        config = read_config(self._metadata, {entry.name: entry for entry in self._entries})
        return config, named_entries(self._entries, config)
