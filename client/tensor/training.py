"""Whether dropout and batch statistics are on: for the whole program, or within a block on one thread."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_in_block: ContextVar[bool | None] = ContextVar("training", default=None)


def is_training() -> bool:
    """Whether dropout and batch statistics are on. Set `Tensor.training` for all threads, or use `Tensor.train()`."""
    return WithTraining.outside_blocks if (mode := _in_block.get()) is None else mode


@contextmanager
def train(mode: bool = True) -> Iterator[None]:
    """Turns dropout and batch statistics on in this thread, for a `with` block or for a decorated function."""
    before = _in_block.get()
    _in_block.set(bool(mode))
    try:
        yield
    finally:
        _in_block.set(before)  # a token would be refused where a generator is closed by another thread


class WithTraining(ABCMeta):
    """Makes `Tensor.training` a property of the class. A subclass of Tensor may be an abstract class too."""

    __instancecheck__, __subclasscheck__ = type.__instancecheck__, type.__subclasscheck__  # ABCMeta's are slow
    outside_blocks = False  # what `Tensor.training` was last set to, outside any `train` block

    @property
    def training(cls) -> bool:
        return is_training()

    @training.setter
    def training(cls, mode: bool) -> None:
        if _in_block.get() is None:
            WithTraining.outside_blocks = mode
        else:
            _in_block.set(bool(mode))

    @training.deleter
    def training(cls) -> None:
        """`mock.patch.object` undoes its work in this way."""
        cls.training = False
