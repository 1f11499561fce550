"""Where a model comes from. Each kind of source gives it in transformers' terms, so families know of no other."""

from __future__ import annotations

import os
from typing import TypeAlias

from tgd.models.hub import ModelFiles
from tgd.models.sources.folder.source import Folder
from tgd.models.sources.gguf.source import GGUF
from tgd.models.sources.interface import Source

__all__ = ["ModelName", "Source", "open_source"]

ModelName: TypeAlias = str | os.PathLike[str] | ModelFiles | Source

_KINDS: tuple[type[Source], ...] = (GGUF,)  # a name that none of these claims is that of a folder


def open_source(name: ModelName) -> Source:
    if isinstance(name, Source):
        return name
    if isinstance(name, ModelFiles):
        name = name.name
    text = os.fspath(name)
    return next((kind for kind in _KINDS if kind.claims(text)), Folder)(text)
