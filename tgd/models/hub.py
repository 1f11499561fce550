"""A model's files: in a folder of the user's, or in the Hugging Face cache, downloaded as they are asked for."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
from concurrent.futures import Future, wait
from functools import cached_property
from pathlib import Path
from typing import Any

from tgd.client.files import refuse_pickle
from tgd.runtime import settings
from tgd.runtime.errors import CacheError, FormatError
from tgd.runtime.files.disk_cache import DiskCache
from tgd.runtime.files.hub import download

_CONFIG = "config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTERS = "tgd takes an adapter only in PEFT's format"
_LISTING_BYTES = 4 << 20


class ModelFiles:
    def __init__(self, name: str | os.PathLike[str], holds: str = _CONFIG) -> None:
        """It `holds` the file that is asked for first."""
        self.name, self._first = os.fspath(name), holds
        self._unreachable: str | None = None  # why the Hub could not be asked
        folder = Path(self.name).expanduser()
        if folder.is_file():
            refuse_pickle(folder)
            reason = "and not GGUF" if holds == _CONFIG else f"and {_ADAPTERS}"
            raise FormatError(f"{self.name} is a file, {reason}: give the folder that holds its {holds}")
        self._folder = folder if self.name and folder.is_dir() else None
        if self._folder is None and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            raise FormatError(f"{self.name!r} is neither a folder nor the name of a model on the Hugging Face Hub")

    def find(self, filename: str) -> Path | None:
        if self._folder:
            return path if (path := self._folder / filename).is_file() else None
        from huggingface_hub import try_to_load_from_cache  # slow to import, and often not needed

        if isinstance(cached := try_to_load_from_cache(self.name, filename), str):
            return Path(cached)
        if cached is not None or filename not in self._listing:  # the cache also knows of files that don't exist
            return None
        try:
            return download(self.name, filename)
        except Exception as error:
            raise FormatError(f"cannot download {filename} of {self.name}: {_first_line(error)}") from None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise self._lacks_part(filename)
        return path

    def text(self, filename: str) -> str:
        path = self.require(filename)
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise FormatError(f"{path} is damaged, or not saved as UTF-8: {error}") from None

    def settings(self, filename: str, is_required: bool = False) -> dict[str, Any]:
        """The contents of a JSON file."""
        if (path := self.require(filename) if is_required else self.find(filename)) is None:
            return {}
        try:
            contents = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is damaged: {error}") from None
        if not isinstance(contents, dict):
            raise FormatError(f"{path} is damaged: it is not a JSON object")
        return contents

    def listing(self) -> list[str]:
        """The names of its files, with those in its subfolders."""
        return names_in(self._folder) if self._folder else self._listing

    def copies(self) -> list[Path]:
        """The folders on this machine that hold some of its files, the newest first."""
        if self._folder:
            return [self._folder]
        from huggingface_hub import constants

        revisions = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}").glob("snapshots/*")
        return sorted(revisions, key=lambda folder: -folder.stat().st_mtime)

    def lacks(self, what: str) -> FormatError:
        if self._unreachable:
            return FormatError(
                f"{what} of {self.name} is not downloaded, and the Hub is out of reach: {self._unreachable}"
            )
        return FormatError(f"{self.name} has no {what}")

    def weights(self) -> Path:
        """The one file, or the index of the shards, with all of them at hand."""
        self.shards()
        return self._weights

    def shards(self) -> list[Path]:
        """The files that hold the weights."""
        if not self._weights.name.endswith(".index.json"):
            return [self._weights]
        shards = self.settings(self._weights.name).get("weight_map")
        names = set(map(str, shards.values())) if isinstance(shards, dict) else ()
        return [self.require(name) for name in sorted(names)]

    def _lacks_part(self, what: str) -> FormatError:
        if not any(name.lower().endswith(".gguf") for name in self.listing()):
            return self.lacks(what)
        if self._first != _CONFIG:
            return self.lacks(f"{what}. It has GGUF files, but {_ADAPTERS}")
        return self.lacks(f"{what}. To take one of its GGUF files, name the format, as in {self.name}:Q4_K_M")

    @cached_property
    def _weights(self) -> Path:
        if named := self.settings(_CONFIG).get("transformers_weights"):
            if not re.fullmatch(r"[^/\\]+\.safetensors(\.index\.json)?", str(named)):
                raise FormatError(f"transformers_weights of {self.name} is {named!r}, not safetensors in its folder")
            return self.require(named)
        if path := self.find(_WEIGHTS) or self.find(_INDEX):
            return path
        if pickled := set(_PICKLED).intersection(self.listing()):
            raise FormatError(
                f"{self.name} has no {_WEIGHTS}, only {min(pickled)}. tgd does not read PyTorch's pickles: "
                "load the model in transformers, and call save_pretrained"
            )
        raise self._lacks_part(f"{_WEIGHTS} (whole or in shards)")

    @cached_property
    def _listing(self) -> list[str]:
        """It is kept for the revision that was downloaded, so that a file which a model lacks costs no request."""
        from huggingface_hub import try_to_load_from_cache

        listings = DiskCache(settings.cache() / "listings-1", _LISTING_BYTES)
        config = try_to_load_from_cache(self.name, self._first)  # whose path names the revision
        if isinstance(config, str) and (kept := listings.get(config)):
            return kept.decode().splitlines()
        try:
            names = _ask_for_listing(self.name)
        except Exception as error:  # which of many depends on the HTTP library that it is built on
            self._unreachable = reason = _first_line(error)
            if isinstance(config, str):
                return []  # offline, with what was downloaded before
            raise FormatError(
                f"{self.name} is not a folder, and the Hugging Face Hub gave no such model: {reason}"
            ) from None
        if isinstance(config, str):
            with contextlib.suppress(CacheError):  # the Hub is then asked again
                listings.put(config, "\n".join(names).encode())
        return names


def names_in(folder: Path) -> list[str]:
    """Of the files in a folder and in its own subfolders."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _ask_for_listing(name: str) -> list[str]:
    """The library sets this request no time limit, and a firewall may drop it without a word."""
    from huggingface_hub import constants, list_repo_files

    answer: Future[list[str]] = Future()

    def ask() -> None:
        try:
            answer.set_result(list_repo_files(name))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="tgd listing", daemon=True).start()  # an executor's would be waited for at exit
    if wait([answer], constants.HF_HUB_ETAG_TIMEOUT).not_done:
        raise TimeoutError(f"no answer in {constants.HF_HUB_ETAG_TIMEOUT} s ($HF_HUB_ETAG_TIMEOUT)")
    return answer.result()


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:160]
