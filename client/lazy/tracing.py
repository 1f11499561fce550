"""How tensors find out that a function is being captured. The tracer itself is in `client/jit`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Size, UOp
from tgd.compiler.sizes import tidy, variables
from tgd.runtime.dtypes import DType
from tgd.runtime.errors import CaptureError

T = TypeVar("T")


class Tracer(Protocol):
    def adopt(self, tensor: Any) -> None:
        """Notes a tensor made inside the function."""

    def stand_in(self, tensor: T) -> T:
        """The tensor that takes the place of one from outside."""

    def outer_grad(self, stand_in: T) -> T | None:
        """The gradient that the tensor came in with."""

    def guard(self, size: UOp, complaint: str, error: type[Exception]) -> None:
        """Has each replay check that a size is not negative."""

    def random_key(self) -> UOp:
        """A scalar that is a new key at each replay."""

    def refuse(self, what: str) -> CaptureError:
        """The error for something that cannot be replayed, with the user's line."""

    def check_outside_use(self, node: UOp) -> None:
        """Refuses a use of one of its tensors that is no part of the capture, unless that tensor is a constant."""


TRACER: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def forbid_in_capture(what: str) -> None:
    if tracer := TRACER.get():
        raise tracer.refuse(what)


def require_natural(size: Size, complaint: str, error: type[Exception] = IndexError) -> None:
    """Raises the error if a size is negative: now where its variables have values, and else at each replay."""
    size = tidy(size)
    if isinstance(size, UOp):
        if size.lo >= 0:
            return
        unbound = [variable for variable in variables([size]) if variable.arg.value is None]
        if unbound and (tracer := TRACER.get()):
            tracer.guard(size, complaint, error)
            return
        if unbound:
            raise ValueError(f"variable {unbound[0].arg.name!r} has no value: give it one with .bind(n)")
    if int(size) < 0:
        raise error(complaint)


def size_as(size: Size, dtype: DType) -> UOp:
    """A size as a scalar of a type that has to hold it."""
    if dtype.is_integer:
        least, most = (size.lo, size.hi) if isinstance(size, UOp) else (size, size)
        if least < dtype.min:
            require_natural(size - int(dtype.min), f"{size} is too small for {dtype}: use a wider type", ValueError)
        if most > dtype.max:
            require_natural(int(dtype.max) - size, f"{size} is too large for {dtype}: use a wider type", ValueError)
    return UOp(Op.SIZE, dtype, (), size)
