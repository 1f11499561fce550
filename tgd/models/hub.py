"""A model's files: in a folder of the user's, or in the Hugging Face cache, downloaded as they are asked for."""

from __future__ import annotations

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from tgd.runtime.errors import FormatError

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class ModelFiles:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self._unreachable: str | None = None  # why the Hub could not be asked
        folder = Path(self.name).expanduser()
        if folder.is_file():
            raise FormatError(f"{self.name} is a file: give the folder that holds the model's config.json")
        self._folder = folder if self.name and folder.is_dir() else None
        if self._folder is None and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            raise FormatError(f"{self.name!r} is neither a folder nor the name of a model on the Hugging Face Hub")

    def find(self, filename: str) -> Path | None:
        if self._folder:
            return path if (path := self._folder / filename).is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import, and often not needed

        if isinstance(cached := try_to_load_from_cache(self.name, filename), str):
            return Path(cached)
        if cached is not None or filename not in self._listing:  # the cache also knows of files that don't exist
            return None
        try:
            return Path(hf_hub_download(self.name, filename))
        except Exception as error:
            raise FormatError(f"cannot download {filename} of {self.name}: {_first_line(error)}") from None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise self._lacks(filename)
        return path

    def settings(self, filename: str, is_required: bool = False) -> dict[str, Any]:
        """The contents of a JSON file."""
        if (path := self.require(filename) if is_required else self.find(filename)) is None:
            return {}
        try:
            settings = json.loads(path.read_bytes())
        except ValueError as error:
            raise FormatError(f"{path} is damaged: {error}") from None
        if not isinstance(settings, dict):
            raise FormatError(f"{path} is damaged: it is not a JSON object")
        return settings

    def weights(self) -> Path:
        """The one file, or the index of the shards, with all of them at hand."""
        if path := self.find(_WEIGHTS):
            return path
        if (index := self.find(_INDEX)) is None:
            raise self._lacks(f"{_WEIGHTS} (whole or in shards)")
        self.shards()
        return index

    def shards(self) -> list[Path]:
        """The files that hold the weights."""
        if path := self.find(_WEIGHTS):
            return [path]
        shards = self.settings(_INDEX).get("weight_map")
        return (
            [self.require(shard) for shard in sorted(set(map(str, shards.values())))]
            if isinstance(shards, dict)
            else []
        )

    @cached_property
    def _listing(self) -> list[str]:
        from huggingface_hub import list_repo_files, try_to_load_from_cache

        try:
            return list_repo_files(self.name)
        except Exception as error:  # which of many depends on the HTTP library that it is built on
            self._unreachable = reason = _first_line(error)
            if isinstance(try_to_load_from_cache(self.name, "config.json"), str):
                return []  # offline, with what was downloaded before
            raise FormatError(
                f"{self.name} is not a folder, and the Hugging Face Hub gave no such model: {reason}"
            ) from None

    def _lacks(self, what: str) -> FormatError:
        if self._unreachable:
            return FormatError(
                f"{what} of {self.name} is not downloaded, and the Hub is out of reach: {self._unreachable}"
            )
        return FormatError(f"{self.name} has no {what}")


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:160]
