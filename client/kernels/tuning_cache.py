"""The results of searches, on disk: a JSON file for each model of device and its driver.

A damaged file or entry costs a new search, and nothing else.
"""

from __future__ import annotations

import hashlib
import warnings
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from tgd.client.kernels.compile_cache import listing
from tgd.compiler.ir.ops import Opt, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.runtime import settings
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.files.atomic import draft_of, make_private


class TuningResult(Struct):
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
    kernels: dict[str, TuningResult]
    checks: dict[str, str] | None = None  # by kernel. Release 0.1.0 writes none


_loaded: dict[Path, dict[str, TuningResult]] = {}


def known(info: DeviceInfo) -> dict[str, TuningResult]:
    if (path := _path(info)) not in _loaded:
        _loaded[path] = _read(path)
    return _loaded[path]


def find(ast: UOp, info: DeviceInfo) -> TuningResult | None:
    return found.get(_key(ast, info)) if (found := known(info)) else None


def save(ast: UOp, info: DeviceInfo, result: TuningResult) -> None:
    """Adds to the file as it is now, since another process may have searched too."""
    path = _path(info)
    _loaded[path] = kernels = _loaded.get(path, {}) | _read(path) | {_key(ast, info): result}
    checks = {key: _check(key, result) for key, result in kernels.items()}
    try:
        make_private(path.parent)
        with draft_of(path) as file:
            file.write(msgspec.json.encode(_File(1, info.name, info.driver, kernels, checks)))
    except OSError as error:
        warnings.warn(f"cannot save to {path.parent} ({error.strerror}): tuning will last until exit", stacklevel=1)


def _read(path: Path) -> dict[str, TuningResult]:
    try:
        file = msgspec.json.decode(path.read_bytes(), type=_File)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return {}
    checks = file.checks
    return {key: won for key, won in file.kernels.items() if checks is None or checks.get(key) == _check(key, won)}


def _check(key: str, result: TuningResult) -> str:
    return _digest(repr((key, result.kernel, result.opts, float(result.speedup))))


def _path(info: DeviceInfo) -> Path:
    return settings.cache() / "tuning" / f"{_digest(repr((info.name, info.driver, *filter(None, [info.native]))))}.json"


def _key(ast: UOp, info: DeviceInfo) -> str:
    features = info.kind, info.compute_units, bool(info.compute_capability), bool(info.max_image_rows)
    return _digest(repr((listing(ast), *features)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
