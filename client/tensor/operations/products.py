"""Matrix products and their kin. Each is a broadcast product under a sum, which the compiler tiles."""

from __future__ import annotations

import re
import string
from typing import Any

from tgd.client.lazy.values import reshaped
from tgd.client.tensor.arguments import unpack_args
from tgd.client.tensor.base import Axes
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir import derive
from tgd.compiler.ir.ops import Op
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DTypeLike, as_dtype, promote


class Products:
    __slots__ = ()

    def _contract(self: Self, other: Self, axis: Axes, dtype: DTypeLike | None = None) -> Self:
        result = promote(self.dtype, other.dtype) if dtype is None else as_dtype(dtype)
        exact = dtypes.float32 if result.is_half else result
        return (self.cast(exact) * other.cast(exact))._reduce(Op.ADD, axis, keepdim=False).cast(result)

    def dot(self: Self, w: Any, dtype: DTypeLike | None = None) -> Self:
        """The matrix product `self @ w`, over batches that broadcast. 16-bit floats add up as float32."""
        other = self._ensure_tensor(w)
        try:
            derive.broadcast(self.shape[:-2], other.shape[:-2])
            fits = self.shape[-1] == other.shape[-min(other.ndim, 2)] and other.ndim > 0
        except (ValueError, IndexError):
            fits = False
        if not fits:
            raise ValueError(f"cannot multiply matrices of shapes {self.shape} and {other.shape}")
        if other.ndim == 1:
            return self._contract(other, -1, dtype)
        columns = other.transpose(-1, -2)
        return (
            self._contract(columns, -1, dtype)
            if self.ndim == 1
            else self.unsqueeze(-2)._contract(columns.unsqueeze(-3), -1, dtype)
        )

    def matmul(self: Self, x: Any, reverse: bool = False, dtype: DTypeLike | None = None) -> Self:
        """The matrix product `self @ x`, or with `reverse`, `x @ self`. `dtype` is the type of the result."""
        return self._ensure_tensor(x).dot(self, dtype) if reverse else self.dot(x, dtype)

    def linear(self: Self, weight: Self, bias: Self | None = None) -> Self:
        """`self @ weight + bias`, or `self * weight + bias` for a vector. Unlike PyTorch, it does not transpose."""
        result = self * weight if weight.ndim == 1 else self.dot(weight)
        return result if bias is None else result + bias

    @classmethod
    def einsum(cls: type[Self], formula: str, *operands: Any) -> Self:
        """A sum of products in Einstein's notation, such as "ij,jk->ik". Operands are taken in turn, from the left."""
        tensors: tuple[Self, ...] = unpack_args(operands)
        terms, wanted = _parse(formula, [tensor.ndim for tensor in tensors])
        labelled = [tensor._on_diagonals(term) for tensor, term in zip(tensors, terms)]
        result, labels = labelled[0]
        for at, (tensor, theirs) in enumerate(labelled[1:], 2):
            both = "".join(dict.fromkeys(labels + theirs))
            needed = wanted + "".join(terms[at:])
            summed = "".join(label for label in both if label not in needed)
            try:
                result = result._sum_of_products(labels, tensor, theirs, both, summed)
            except ValueError:
                raise ValueError(f"shapes {[tensor.shape for tensor in tensors]} do not fit {formula!r}") from None
            labels = "".join(label for label in both if label in needed)
        result = result.sum([axis for axis, label in enumerate(labels) if label not in wanted], dtype=result.dtype)
        return result._align_labels("".join(label for label in labels if label in wanted), wanted)

    def _sum_of_products(
        self: Self, labels: str, other: Self, theirs: str, order: str, summed: str, dtype: DTypeLike | None = None
    ) -> Self:
        """Each axis has a letter. The products have all of them, in `order`, and the result those not `summed`."""
        axes = list(map(order.index, summed))
        return self._align_labels(labels, order)._contract(other._align_labels(theirs, order), axes, dtype)

    def _align_labels(self: Self, labels: str, order: str) -> Self:
        """The axes in that order, with size 1 for the labels that this tensor lacks."""
        sizes, axes = dict(zip(labels, self.shape)), [labels.index(label) for label in order if label in labels]
        ordered = self if axes == sorted(axes) else self.permute(axes)
        return self._wrap(reshaped(ordered._node, tuple(sizes.get(label, 1) for label in order)))

    def _on_diagonals(self: Self, labels: str) -> tuple[Self, str]:
        """Takes the diagonal wherever a label repeats."""
        for second, label in enumerate(labels):
            if (first := labels.index(label)) < second:
                if self.shape[second] != self.shape[first]:
                    raise ValueError(f"label {label!r} stands for axes of different sizes in shape {self.shape}")
                others = labels[:first] + labels[first + 1 : second] + labels[second + 1 :]
                return self.diagonal(0, first, second)._on_diagonals(others + label)
        return self, labels


def _parse(formula: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters in the place of each `...`."""
    left, arrow, right = formula.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in (*terms, right)):
        raise ValueError(f"{formula!r} is not a formula for {len(ranks)} operands")
    counts = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in formula)[: max(0, *counts)]
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts)]
    once = "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    wanted = right.replace("...", spare) if arrow else spare + once
    if list(map(len, terms)) != ranks or len(set(wanted)) < len(wanted) or not set(wanted) <= set("".join(terms)):
        raise ValueError(f"{formula!r} does not fit operands with {ranks} axes")
    return terms, wanted
