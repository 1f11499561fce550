"""Random tensors, made on the device by a counter-based generator."""

from __future__ import annotations

import math
import operator
from typing import Any, Unpack

from tgd.client.lazy.seeds import random_state, set_seed
from tgd.client.lazy.tracing import TRACER, forbid_in_capture
from tgd.client.tensor.arguments import Options, as_shape, read_options
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import Home, Op
from tgd.compiler.ir.uop import Shape, UOp
from tgd.compiler.sizes import product
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

_PRECISION = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


class Random:
    __slots__ = ()

    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Seeds the random numbers. The same seed and the same calls give the same numbers, on any devices."""
        forbid_in_capture("sets the random seed")
        set_seed(operator.index(seed))

    @classmethod
    def _random_bits(cls: type[Self], shape: Shape, device: Home) -> Self:
        tracer = TRACER.get()
        key = tracer.random_key() if tracer else UOp(Op.SCALAR, dtypes.uint64, (), random_state().next_key())
        counter = UOp(Op.IOTA, dtypes.uint64, (), Place((product(shape),), device))
        return cls._wrap(UOp(Op.THREEFRY, dtypes.uint64, (key, counter))).reshape(shape)

    def _to_unit_interval(self: Self, dtype: DType, skip: int = 0) -> Self:
        """Random bits as a number in [0, 1) that the type holds exactly."""
        if (precision := _PRECISION.get(dtype)) is None:
            raise TypeError(f"this distribution needs a float type, not {dtype}")
        whole = (self << skip if skip else self) >> 64 - precision
        return (whole.double() if precision > 24 else whole.int().float()) * 2.0**-precision

    def _to_normal(self: Self, dtype: DType) -> Self:
        """The Box-Muller transform, on the two halves of each draw."""
        radius = (-2 * (1 - (self >> 32 << 32)._to_unit_interval(dtype)).log()).sqrt()
        return radius * (self._to_unit_interval(dtype, skip=32) * math.tau).cos()

    @classmethod
    def rand(cls: type[Self], *shape: Any, **options: Unpack[Options]) -> Self:
        """Random numbers, uniform from 0 up to but not including 1."""
        dtype, device = read_options(options, dtypes.float32)
        return cls._random_bits(as_shape(shape), device)._to_unit_interval(dtype)._as_leaf(dtype, options)

    @classmethod
    def uniform(cls: type[Self], *shape: Any, low: float = 0.0, high: float = 1.0, **options: Unpack[Options]) -> Self:
        """Random numbers, uniform from `low` to `high`."""
        dtype, device = read_options(options, dtypes.float32)
        return (cls._random_bits(as_shape(shape), device)._to_unit_interval(dtype) * (high - low) + low)._as_leaf(
            dtype, options
        )

    @classmethod
    def normal(cls: type[Self], *shape: Any, mean: float = 0.0, std: float = 1.0, **options: Unpack[Options]) -> Self:
        """Random numbers from the normal distribution with this mean and standard deviation."""
        dtype, device = read_options(options, dtypes.float32)
        bits, exact = cls._random_bits(as_shape(shape), device), dtypes.float32 if dtype.is_half else dtype
        return (bits._to_normal(exact) * std + mean)._as_leaf(dtype, options)

    @classmethod
    def randn(cls: type[Self], *shape: Any, **options: Unpack[Options]) -> Self:
        """Random numbers from the normal distribution with a mean of 0 and a variance of 1."""
        return cls.normal(*shape, **options)

    @classmethod
    def randint(cls: type[Self], *shape: Any, low: int = 0, high: int = 10, **options: Unpack[Options]) -> Self:
        """Random integers from `low` up to but not including `high`. Unlike in PyTorch, those two are keywords."""
        dtype, device = read_options(options, dtypes.int32)
        if not dtype.is_integer or not dtype.min <= low < high <= dtype.max + 1:
            raise ValueError(f"cannot draw {dtype} from {low} up to {high}")
        bits = cls._random_bits(as_shape(shape), device)
        return ((bits % (high - low) if high - low < 1 << 64 else bits) + low)._as_leaf(dtype, options)

    @classmethod
    def randperm(cls: type[Self], n: int, **options: Unpack[Options]) -> Self:
        """The integers from 0 to `n - 1`, in a random order."""
        dtype, device = read_options(options, dtypes.int32)
        if n - 1 > (2 ** _PRECISION[dtype] if dtype.is_float else dtype.max):
            raise ValueError(f"{dtype} cannot hold each number up to {n - 1}")
        return cls._random_bits(as_shape((n,)), device).argsort()._as_leaf(dtype, options)

    def rand_like(self: Self, **options: Unpack[Options]) -> Self:
        """`rand`, with this tensor's shape, type and device."""
        return self.rand(self.shape, **self._options_like(options))

    def randn_like(self: Self, **options: Unpack[Options]) -> Self:
        """`randn`, with this tensor's shape, type and device."""
        return self.randn(self.shape, **self._options_like(options))

    @classmethod
    def _uniform_within(cls: type[Self], shape: Shape, bound: float, options: Options) -> Self:
        return cls.uniform(shape, low=-bound, high=bound, **options)

    @classmethod
    def scaled_uniform(cls: type[Self], *shape: Any, **options: Unpack[Options]) -> Self:
        """Random weights, uniform within ±1 / sqrt(the number of elements)."""
        return cls._uniform_within(sizes := as_shape(shape), int(product(sizes)) ** -0.5, options)

    @classmethod
    def glorot_uniform(cls: type[Self], *shape: Any, **options: Unpack[Options]) -> Self:
        """Random weights, uniform within ±sqrt(6 / (the first size + the product of the others))."""
        return cls._uniform_within(sizes := as_shape(shape), math.sqrt(6 / int(sizes[0] + product(sizes[1:]))), options)

    @classmethod
    def kaiming_uniform(cls: type[Self], *shape: Any, a: float = 0.01, **options: Unpack[Options]) -> Self:
        """Uniform random weights with He's variance, for a leaky ReLU of slope `a`. The first axis is the outputs."""
        return cls._uniform_within(
            sizes := as_shape(shape), math.sqrt(6 / (1 + a * a) / int(product(sizes[1:]))), options
        )

    @classmethod
    def kaiming_normal(cls: type[Self], *shape: Any, a: float = 0.01, **options: Unpack[Options]) -> Self:
        """Normal random weights with He's variance, for a leaky ReLU of slope `a`. The first axis is the outputs."""
        return cls.normal(*shape, std=math.sqrt(2 / (1 + a * a) / int(product(as_shape(shape)[1:]))), **options)

    def _with_gumbel_noise(self: Self) -> Self:
        """The greatest of these is a draw from the softmax of this tensor."""
        return self - (-self.rand(self.shape, device=self.device).maximum(2.0**-25).log()).log()

    def multinomial(self: Self, num_samples: int = 1, replacement: bool = False) -> Self:
        """Draws `num_samples` positions along the last axis, each with a probability in proportion to its element."""
        if self.ndim not in (1, 2):
            raise ValueError(f"multinomial needs a vector or a matrix of weights, not shape {self.shape}")
        scores = self.detach().float().log()
        if replacement or num_samples == 1:
            return scores.unsqueeze(-2).expand(*self.shape[:-1], num_samples, -1)._with_gumbel_noise().argmax(-1)
        return scores._with_gumbel_noise().topk(num_samples)[1]

    def dropout(self: Self, p: float = 0.5) -> Self:
        """While training, zeroes each element with probability `p`, and scales the rest to keep the mean."""
        if not 0 <= p <= 1:
            raise ValueError(f"a probability is from 0 to 1, not {p}")
        if not self.training or p == 0:
            return self.clone()
        return (self.rand(self.shape, device=self.device) >= p).where(self / (1 - p) if p < 1 else self, 0)
