"""The results of searches, on disk: a JSON file for each model of device and its driver.

A file that cannot be read costs a new search, and nothing else.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from tgd.client.kernels.compiled import listing
from tgd.compiler.ir.ops import Opt, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.runtime import settings
from tgd.runtime.devices import DeviceInfo


class Winner(Struct):
    kernel: str  # its name, for people
    opts: list[tuple[str, int, int]] | None  # None if nothing beat the heuristics
    speedup: float

    def options(self) -> list[Opt] | None:
        if self.opts is None or any(name not in OptOps.__members__ for name, _, _ in self.opts):
            return None
        return [Opt(OptOps[name], axis, amount) for name, axis, amount in self.opts]


class _File(Struct):
    version: Literal[1]
    device: str
    driver: str
    kernels: dict[str, Winner]


_loaded: dict[Path, dict[str, Winner]] = {}


def known(info: DeviceInfo) -> dict[str, Winner]:
    if (path := _path(info)) not in _loaded:
        _loaded[path] = _read(path)
    return _loaded[path]


def find(ast: UOp, info: DeviceInfo) -> Winner | None:
    return found.get(_key(ast, info)) if (found := known(info)) else None


def keep(ast: UOp, info: DeviceInfo, winner: Winner) -> None:
    """Adds to the file as it is now, since another process may have searched too."""
    path, temporary = _path(info), None
    _loaded[path] = kernels = _loaded.get(path, {}) | _read(path) | {_key(ast, info): winner}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            temporary = file.name
            file.write(msgspec.json.encode(_File(1, info.name, info.driver, kernels)))
        os.replace(temporary, path)
    except OSError as error:
        warnings.warn(f"cannot save to {path.parent} ({error.strerror}): tuning will last until exit", stacklevel=1)
        if temporary:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _read(path: Path) -> dict[str, Winner]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_File).kernels
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return {}


def _path(info: DeviceInfo) -> Path:
    return settings.cache() / "tuning" / f"{_digest(repr((info.name, info.driver, *filter(None, [info.native]))))}.json"


def _key(ast: UOp, info: DeviceInfo) -> str:
    features = info.kind, info.compute_units, bool(info.compute_capability), bool(info.max_image_rows)
    return _digest(repr((listing(ast), *features)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
