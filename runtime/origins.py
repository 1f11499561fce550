"""Which line of the user's program asked for something, for error messages and profiles."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# tgd's own models are ordinary tensor code, and their lines say more than the line that called them.
_LIBRARY = tuple(os.path.join(_PACKAGE, part, "") for part in ("client", "compiler", "nn", "onnx", "runtime"))


def user_line(known: int = 0) -> str:
    """The operation that the user called, and where: `matmul (train.py:41)`.

    `known` frames, from the caller's outward, are the library's and are not the operation, so they are passed over.
    """
    frame: FrameType = sys._getframe(1 + known)
    operation = ""
    while _is_library((code := frame.f_code).co_filename) and (back := frame.f_back):
        operation, frame = code.co_name, back
    return _describe(operation, code.co_filename, frame.f_lineno)


@functools.cache
def _is_library(path: str) -> bool:
    return path.startswith(_LIBRARY)


@functools.lru_cache(4096)
def _describe(operation: str, path: str, line: int) -> str:
    place = f"{os.path.basename(path)}:{line}".encode(errors="replace").decode()
    return f"{operation.strip('_')} ({place})" if operation else place
