"""Special functions that C's library lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tgd.client.tensor import Tensor
from tgd.torch.lazy.templates import Context
from tgd.torch.operators.pointwise import of_c_library, pointwise
from tgd.torch.operators.table import lowers

_erfc = of_c_library("erfc")
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # the even ones, from the 2nd
_SHIFT = 10  # from which on the asymptotic series of the gamma family are exact to float64


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    total = x._as_tensor(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _digamma(x: Tensor) -> Tensor:
    near = (x < 0).where(1 - x, x)
    far = near + _SHIFT
    series = _polynomial(far**-2, [0, *(number / (2 * at) for at, number in enumerate(_BERNOULLI, 1))])
    value = far.log() - 0.5 / far - series - sum((1 / (near + step) for step in range(1, _SHIFT)), 1 / near)
    reflected = x.eq(x.floor()).where(math.nan, value - math.pi / (math.pi * (x - x.round())).tan())
    return (x < 0).where(reflected, value)


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's, for a positive `q`, by the formula of Euler and Maclaurin."""
    far = q + _SHIFT
    power = far**-s
    total = sum(((q + step) ** -s for step in range(_SHIFT)), power * (far / (s - 1) + 0.5))
    term = power * s / far
    for at, number in enumerate(_BERNOULLI, 1):
        total, term = total + term * (number / math.factorial(2 * at)), term * (s + 2 * at - 1) * (s + 2 * at) / far**2
    return total


@lowers("polygamma")
def _polygamma(context: Context, order: int, x: Tensor) -> Tensor:
    x = x.cast(context.exact)
    if not order:
        return _digamma(x)
    # The derivative of the cotangent is a polynomial in the cotangent.
    coefficients = [0.0, 1.0]
    for _ in range(order):
        slopes = [power * value for power, value in enumerate(coefficients)][1:]
        coefficients = [-a - b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes])]
    value = _zeta(context.tensor(order + 1, x.dtype), (x < 0).where(1 - x, x)) * float(math.factorial(order))
    cotangent = _polynomial(1 / (math.pi * (x - x.round())).tan(), coefficients) * math.pi ** (order + 1)
    return (x < 0).where(-value - cotangent, value if order % 2 else -value)


def _inverse_erfc(tail: Tensor, rest: Tensor) -> Tensor:
    """Winitzki's guess, and Halley's steps from there. `tail` is from 0 to 1, and `rest` is exactly 1 minus that."""
    log = (tail < 0.5).where((tail * (2 - tail)).log(), (-rest * rest).log1p())
    middle = 2 / (math.pi * 0.147) + log / 2
    x = ((middle * middle - log / 0.147).sqrt() - middle).relu().sqrt()
    for _ in range(3 if x.dtype.itemsize == 8 else 2):
        error = (tail < 0.5).where(tail - _erfc(x), x.erf() - rest)
        x = x - error / ((-x * x).exp() * (2 / math.sqrt(math.pi)) + x * error)
    return tail.eq(0).where(math.inf, x)


def _inverse_normal(p: Tensor) -> Tensor:
    return (_inverse_erfc(2 * p.minimum(1 - p), (2 * p - 1).abs()) * math.sqrt(2)).copysign(p - 0.5)


def _scaled_erfc(x: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`. Far out, a continued fraction."""
    fraction = x
    for step in range(24, 0, -1):
        fraction = x + step / 2 / fraction
    return (x > 4).where(1 / math.sqrt(math.pi) / fraction, (x * x).exp() * _erfc(x))


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """The modified function of the first kind, times `exp(-abs(x))`: a power series, and far out an asymptotic one."""
    size, (edge, near_terms, far_terms) = x.abs(), (20, 36, 28) if x.dtype.itemsize == 8 else (10, 18, 12)
    near, far = x._as_tensor(1, x.dtype), x._as_tensor(1, x.dtype)
    for k in range(near_terms, 0, -1):
        near = 1 + near * (x * x) / (4 * k * (k + order))
    for k in range(far_terms, 0, -1):
        far = 1 + far * (((2 * k - 1) ** 2 - 4 * order) / (8 * k)) / size
    value = (size < edge).where(near * (size / 2) ** order * (-size).exp(), far * (math.tau * size).rsqrt())
    return value.copysign(x) if order else value


pointwise("digamma", _digamma)
pointwise("erfinv", lambda x: _inverse_erfc(1 - x.abs(), x.abs()).copysign(x))
pointwise("special_ndtri", _inverse_normal)
pointwise("special_erfcx", _scaled_erfc)
pointwise("special_i0e", lambda x: _scaled_bessel(0, x))
pointwise("special_i1e", lambda x: _scaled_bessel(1, x))
pointwise("i0 special_modified_bessel_i0", lambda x: _scaled_bessel(0, x) * x.abs().exp())
pointwise("special_i1 special_modified_bessel_i1", lambda x: _scaled_bessel(1, x) * x.abs().exp())
pointwise("special_spherical_bessel_j0", lambda x: x.eq(0).where(1, x.isinf().where(0, x.sin() / x)))
