"""The term that LoRA adds to a linear layer's output: the product of its input with two thin matrices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tgd.client.tensor import Tensor

_is_inference = ContextVar("inference", default=False)


@dataclass
class LowRank:
    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float
    dropout: float

    def __call__(self, x: Tensor) -> Tensor:
        if _is_inference.get():
            return (x @ self.a.detach().T * self.scale) @ self.b.detach().T
        return (x.dropout(self.dropout) @ self.a.T * self.scale) @ self.b.T


@contextmanager
def inference() -> Iterator[None]:
    """Adapters take no gradient and drop nothing. The fast kernels serve only activations that need no gradient."""
    token = _is_inference.set(True)
    try:
        yield
    finally:
        _is_inference.reset(token)
