"""What `==` means on nodes. The compiler asks by it whether two are the same one. A kernel's author compares values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tgd.compiler.ir.node import Node
from tgd.compiler.ir.ops import INDEX, VOID

_IS_WRITING = ContextVar("is_writing_kernel", default=False)


@contextmanager
def writing_kernel() -> Iterator[None]:
    """In this block, `==` and `!=` on a kernel's values mean `eq` and `ne` to code outside tgd."""
    token = _IS_WRITING.set(True)
    try:
        yield
    finally:
        _IS_WRITING.reset(token)


def equality(of_values: Callable[[Any, Any], Any]) -> Callable[[Any, object], Any]:
    """`__eq__` or `__ne__`. Given NotImplemented, Python goes on to compare identities."""

    def compare(node: Node, other: object) -> Any:
        if not _IS_WRITING.get() or sys._getframe(1).f_globals.get("__name__", "").startswith("tgd."):
            return NotImplemented
        if not _is_value(node) and not _is_value(other):
            return NotImplemented
        return of_values(node, other.item() if isinstance(other, np.generic | np.ndarray) else other)

    return compare


def _is_value(node: object) -> bool:
    """A size is not one, so that shapes can be compared."""
    if not isinstance(node, Node) or node.device is not None or node.dtype is VOID:
        return False
    return node.dtype is not INDEX or bool(node.ranges)
