"""Operators that draw random numbers. Each element's bits depend on its position and on the call's key alone."""

from __future__ import annotations

import math
from typing import Any

import torch

from tgd.client.tensor import Tensor
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, UOp
from tgd.compiler.sizes import product
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType
from tgd.torch.lazy.templates import Context
from tgd.torch.lazy.types import torch_type
from tgd.torch.operators.table import composes, exemplifies, lowers

_DIGITS = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}
_TRIES = 7


def _bits(context: Context, shape: Shape) -> Tensor:
    counter = UOp(Op.IOTA, dtypes.uint64, (), Place((product(shape),), context.device))
    return Tensor._wrap(UOp(Op.THREEFRY, dtypes.uint64, (context.key(), counter))).reshape(shape)


def _unit(context: Context, dtype: DType = dtypes.float32, shape: Shape | None = None) -> Tensor:
    """Uniform, from 0 up to but not including 1."""
    return _bits(context, context.shape if shape is None else shape)._to_unit_interval(dtype)


def _exponential(context: Context, dtype: DType, shape: Shape | None = None) -> Tensor:
    """It is never zero, as it may be divided by."""
    return -(-_unit(context, dtype, shape).maximum(2.0 ** -(_DIGITS[dtype] + 1))).log1p()


def _standard_normal(context: Context) -> Tensor:
    return _bits(context, context.shape)._to_normal(context.exact)


def _require(is_right: bool, message: str) -> None:
    if not is_right:
        raise RuntimeError(message)


@lowers("uniform")
def _uniform(context: Context, x: Tensor, low: float, high: float) -> Tensor:
    _require(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    drawn = (_unit(context, context.dtype) * (high - low) + low).cast(context.dtype)
    return drawn.eq(high).where(low, drawn)


@lowers("normal_functional normal")
def _normal(context: Context, *args: Any) -> Tensor:
    mean, deviation = args[:2] if len(args) == 2 or not isinstance(args[0], Tensor) else args[1:]
    _require(isinstance(deviation, Tensor) or deviation >= 0, f"normal expects std >= 0.0, but found std {deviation}")
    return _standard_normal(context) * context.tensor(deviation, context.exact) + context.tensor(mean, context.exact)


@lowers("bernoulli")
def _bernoulli(context: Context, x: Tensor, chance: Any = None) -> Tensor:
    chance = x if chance is None else chance
    _require(isinstance(chance, Tensor) or 0 <= chance <= 1, f"bernoulli_ expects p to be in [0, 1], but got {chance}")
    return _unit(context) < context.tensor(chance, dtypes.float32)


@lowers("native_dropout")
def _dropout(context: Context, x: Tensor, chance: float, is_training: bool | None) -> tuple[Tensor, Any]:
    if is_training is False:
        return x, True
    is_kept = _unit(context) >= chance
    return x.cast(context.exact) * is_kept * (1 / (1 - chance) if chance < 1 else 0), is_kept


@lowers("random")
def _integers(context: Context, x: Tensor, *bounds: int | None) -> Tensor:
    low, high = (0, *bounds, None)[:2] if len(bounds) < 2 else bounds
    return _between(context, low or 0, high)


def _between(context: Context, low: int, high: int | None) -> Tensor:
    dtype = context.dtype
    high = ((1 << _DIGITS[dtype]) if dtype.is_float else int(dtype.max)) + 1 if high is None else high
    _require(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    _require(dtype.is_float or dtype.min <= low < high <= dtype.max + 1, f"{dtype} cannot hold {low} to {high - 1}")
    bits = _bits(context, context.shape)
    return (bits % (high - low) if high - low < 1 << 64 else bits).long() + low


@lowers("multinomial")
def _multinomial(context: Context, weights: Tensor, count: int, with_replacement: bool) -> Tensor:
    weights = weights.float()
    is_bad = ~((weights >= 0) & weights.isfinite()).all(-1) | weights.sum(-1).eq(0)
    context.refuse_if(is_bad, RuntimeError, "multinomial: a row of weights has inf, nan or a negative, or is all zero")
    if count == 1 or not with_replacement:
        scores = weights / _exponential(context, dtypes.float32, weights.shape)
        return scores.argmax(-1) if count == 1 else scores.topk(count)[1]
    ends = weights.cumsum(-1).cummax(-1)[0].unsqueeze(-2)
    points = _unit(context).unsqueeze(-1) * ends[..., -1:]
    return ((ends <= points) & (ends < ends[..., -1:])).sum(-1)


@lowers("exponential")
def _waiting_time(context: Context, x: Tensor, rate: float) -> Tensor:
    _require(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return _exponential(context, context.exact) / rate


@lowers("geometric")
def _trials(context: Context, x: Tensor, chance: float) -> Tensor:
    _require(0 < chance < 1, f"geometric_ expects p to be in (0, 1), but got p={chance}")
    return (_exponential(context, dtypes.float32) / -math.log1p(-chance)).ceil()


@lowers("_standard_gamma")
def _gamma(context: Context, shapes: Tensor, generator: object) -> Tensor:
    """By Marsaglia and Tsang's method, which rejects under a twentieth of its draws. So a few tries are enough."""
    shapes = shapes.cast(context.exact)
    scale = (shapes < 1).where(shapes + 1, shapes) - 1 / 3
    found = scale
    for _ in range(_TRIES):
        normal = _standard_normal(context)
        cube = (1 + normal / (9 * scale).sqrt()) ** 3
        is_taken = -_exponential(context, context.exact) < normal * normal / 2 + scale * (1 - cube + cube.log())
        found = ((cube > 0) & is_taken).where(scale * cube, found)
    found = (shapes < 1).where(found * (-_exponential(context, context.exact) / shapes).exp(), found)
    return found.maximum(torch.finfo(torch_type(context.dtype)).tiny)


@composes("_sample_dirichlet.default")
def _dirichlet(shapes: torch.Tensor, generator: object = None) -> torch.Tensor:
    draws, limits = torch._standard_gamma(shapes.double()), torch.finfo(shapes.dtype)
    return (draws / draws.sum(-1, keepdim=True)).to(shapes.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


exemplifies("_standard_gamma")(lambda shapes, generator=None: torch.empty_like(shapes))
lowers("rand.default rand_like.default")(lambda context, *_: _unit(context, context.dtype))
lowers("randn.default randn_like.default")(lambda context, *_: _standard_normal(context))
lowers("randint.default")(lambda context, high, shape: _between(context, 0, high))
lowers("randint.low")(lambda context, low, high, shape: _between(context, low, high))
lowers("randperm")(lambda context, count: _bits(context, context.shape).argsort())
lowers("log_normal")(lambda context, x, mean, deviation: _normal(context, mean, deviation).exp())
lowers("cauchy")(lambda context, x, median, scale: ((_unit(context) - 0.5) * math.pi).tan() * scale + median)
