"""Operations that combine elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

from tgd.client.lazy.values import reshaped
from tgd.client.tensor.base import Axes
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir.arguments import Fold
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Size
from tgd.compiler.sizes import product
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DTypeLike, as_dtype


class Reductions:
    __slots__ = ()

    def _reduce(self: Self, op: Op, axis: Axes, keepdim: bool) -> Self:
        node, axes = self._node, self._axes(axis)
        if op in (Op.MAX, Op.MIN) and any(node.shape[at] == 0 for at in axes):
            raise ValueError(f"an empty axis has no {op.name.lower()}imum: the shape is {node.shape}")
        real = tuple(at for at in axes if node.shape[at] != 1)
        folded = self._apply(Op.FOLD, Fold(op, real)) if real else self.clone()
        kept = tuple(size for at, size in enumerate(node.shape) if at not in axes)
        return folded if keepdim else self._wrap(reshaped(folded._node, kept))

    def _accumulate(self: Self, dtype: DTypeLike | None, combine: Callable[[Self], Self]) -> Self:
        """As in PyTorch, integers add up as 64 bits, and 16-bit floats as float32 before they are rounded."""
        is_kept = self.dtype.is_float or self.dtype is dtypes.uint64
        x = self.cast(as_dtype(dtype) if dtype is not None else self.dtype if is_kept else dtypes.int64)
        return x._upcasting(combine) if x.dtype.is_half else combine(x)

    def _count(self: Self, axis: Axes) -> Size:
        return product(self.shape[at] for at in self._axes(axis))

    def sum(self: Self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Self:
        """The sum over `axis`: one axis, several, or None for all. `keepdim` leaves each with a size of 1.

        Integers add up as int64, unless `dtype` is given.
        """
        return self._accumulate(dtype, lambda x: x._reduce(Op.ADD, axis, keepdim))

    def prod(self: Self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Self:
        """The product over `axis`. Integers are multiplied as int64, unless `dtype` is given."""
        return self._accumulate(dtype, lambda x: x._reduce(Op.MUL, axis, keepdim))

    def max(self: Self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The greatest element over `axis`, without its position, like PyTorch's `amax`. Ties share the gradient."""
        return self._reduce(Op.MAX, axis, keepdim)

    def min(self: Self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The least element over `axis`, without its position, like PyTorch's `amin`. Ties share the gradient."""
        return self._reduce(Op.MIN, axis, keepdim)

    def any(self: Self, axis: Axes = None, keepdim: bool = False) -> Self:
        """Whether any element over `axis` is true or not zero."""
        return self.bool()._reduce(Op.OR, axis, keepdim)

    def all(self: Self, axis: Axes = None, keepdim: bool = False) -> Self:
        """Whether every element over `axis` is true or not zero."""
        return self.bool()._reduce(Op.AND, axis, keepdim)

    def mean(self: Self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Self:
        """The average over `axis`. That of integers is float32."""
        if dtype is not None:
            if not as_dtype(dtype).is_float:
                raise TypeError(f"a mean is a float, not {as_dtype(dtype)}")
            return self.cast(dtype).mean(axis, keepdim)
        return self._upcasting(lambda x: x.sum(axis, keepdim) / self._count(axis))

    def var(self: Self, axis: Axes = None, keepdim: bool = False, correction: int = 1) -> Self:
        """The variance over `axis`. Its divisor is the number of elements less `correction`."""

        def variance(x: Self) -> Self:
            freedom = x._as_tensor(self._count(axis) - correction, x.dtype).relu()
            return (x - x.mean(axis, keepdim=True)).square().sum(axis, keepdim) / freedom

        return self._upcasting(variance)

    def std(self: Self, axis: Axes = None, keepdim: bool = False, correction: int = 1) -> Self:
        """The standard deviation over `axis`: the square root of `var`."""
        return self._upcasting(lambda x: x.var(axis, keepdim, correction)._safe_sqrt())

    def _safe_sqrt(self: Self) -> Self:
        """A square root whose gradient at zero is zero, not infinite."""
        is_zero = self.eq(0)
        return is_zero.where(0, is_zero.where(1, self).sqrt())

    def var_mean(self: Self, axis: Axes = None, keepdim: bool = False, correction: int = 1) -> tuple[Self, Self]:
        """`var` and `mean`, as a pair."""
        return self.var(axis, keepdim, correction), self.mean(axis, keepdim)

    def std_mean(self: Self, axis: Axes = None, keepdim: bool = False, correction: int = 1) -> tuple[Self, Self]:
        """`std` and `mean`, as a pair."""
        return self.std(axis, keepdim, correction), self.mean(axis, keepdim)

    def norm(self: Self, p: float = 2.0, axis: Axes = None, keepdim: bool = False) -> Self:
        """The vector `p`-norm over `axis`. `p` may also be 0 or infinite."""

        def general(x: Self) -> Self:
            # Zeros are kept out of the powers, whose slope there is not finite.
            total = x.eq(0).where(0 if p > 0 else math.inf, x.eq(0).where(1, x).abs() ** p).sum(axis, keepdim)
            return total.eq(0).where(0, total.eq(0).where(1, total) ** (1 / p))

        if math.isinf(p):
            return self.abs()._reduce(Op.MAX if p > 0 else Op.MIN, axis, keepdim)
        if p == 0:
            return self.ne(0).sum(axis, keepdim).cast(self._as_float().dtype)
        return self._upcasting((lambda x: x.square().sum(axis, keepdim)._safe_sqrt()) if p == 2 else general)

    def _arg_extreme(self: Self, op: Op, axis: int | None, keepdim: bool) -> Self:
        if axis is None or not self.ndim:
            found = self.flatten()._arg_extreme(op, axis or 0, False)
            return found.reshape([1] * self.ndim) if keepdim else found
        x = self.detach().contiguous()  # both passes have to see the very same bits
        is_extreme = x.eq(x._reduce(op, axis, keepdim=True)) | x.isnan()
        return is_extreme.where(x._positions(axis), x.shape[axis]).min(axis, keepdim)

    def argmax(self: Self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The first position of the greatest element, or of a NaN, along `axis` or in the flattened tensor."""
        return self._arg_extreme(Op.MAX, axis, keepdim)

    def argmin(self: Self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The first position of the least element, or of a NaN, along `axis` or in the flattened tensor."""
        return self._arg_extreme(Op.MIN, axis, keepdim)

    def _softmax_shift(self: Self, axis: Axes) -> Self:
        """What to subtract before an exponential, so that it cannot overflow."""
        return self.detach().max(axis, keepdim=True) if self._count(axis) != 0 else self._as_tensor(0, self.dtype)

    def logsumexp(self: Self, axis: Axes = None, keepdim: bool = False) -> Self:
        """`log(sum(exp(self)))` over `axis`, without overflow."""

        def compute(x: Self) -> Self:
            peak = x._softmax_shift(axis)
            peak = peak.isinf().where(0, peak)
            total = (x - peak).exp().sum(axis, keepdim=True).log() + peak
            return total if keepdim else total.squeeze(self._axes(axis))

        return self._upcasting(compute)

    def softmax(self: Self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """`exp(self)`, scaled to add up to 1 over `axis`."""

        def compute(x: Self) -> Self:
            powers = (x - x._softmax_shift(axis)).exp()
            return powers / powers.sum(axis, keepdim=True)

        return self.cast(dtype or self.dtype)._upcasting(compute)

    def softmin(self: Self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """The `softmax` of `-self`."""
        return (-self.cast(dtype or self.dtype)._as_float()).softmax(axis)

    def log_softmax(self: Self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """The logarithm of `softmax`, which stays finite where that would round to zero."""

        def compute(x: Self) -> Self:
            shifted = x - x._softmax_shift(axis)
            return shifted - shifted.exp().sum(axis, keepdim=True).log()

        return self.cast(dtype or self.dtype)._upcasting(compute)
