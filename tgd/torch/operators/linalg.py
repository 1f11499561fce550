"""Factorisations and solvers, over batches. Each takes a few kernels for each column, so they suit small matrices."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tgd.client.tensor import Tensor
from tgd.compiler.ir import derive
from tgd.runtime import dtypes
from tgd.torch.lazy.templates import Context
from tgd.torch.lazy.types import Unsupported
from tgd.torch.operators.table import Operator, aten, composes, exemplifies, lowers

_MAX_STEPS = 1024


def _steps(a: Tensor) -> range:
    if (count := min(a._static_size(a.ndim - axis, "a factorisation") for axis in (1, 2))) > _MAX_STEPS:
        raise Unsupported(f"it for matrices of more than {_MAX_STEPS} rows and columns")
    return range(count)


def _row(a: Tensor, at: int) -> Tensor:
    return a.narrow(-2, at, 1)


def _column(a: Tensor, at: int) -> Tensor:
    return a.narrow(-1, at, 1)


def _flipped(a: Tensor) -> Tensor:
    return a.transpose(-1, -2)


def _identity(a: Tensor, rows: Any, columns: Any = None) -> Tensor:
    return Tensor.eye(rows, columns, dtype=a.dtype, device=a.device)


def _first(is_bad: Tensor) -> Any:
    """As LAPACK reports a failure: its position from 1, or 0."""
    return is_bad.any(-1).where(is_bad.argmax(-1) + 1, 0) if is_bad.shape[-1] else 0


def _solved(a: Tensor, b: Tensor, is_upper: bool, has_unit_diagonal: bool = False) -> Tensor:
    """The x for which `a @ x` is `b`, where only one triangle of `a` counts."""
    b, rows = b.expand(*derive.broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), a._positions(-2)
    for k in reversed(_steps(a)) if is_upper else _steps(a):
        known = _row(b, k) if has_unit_diagonal else _row(b, k) / _row(_column(a, k), k)
        b = rows.eq(k).where(known, (rows < k if is_upper else rows > k).where(b - _column(a, k) * known, b))
        b = b.contiguous()
    return b


@lowers("linalg_solve_triangular")
def _solve_triangular(context: Context, a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Any:
    if left:
        return _solved(a, b, upper, unitriangular)
    return _flipped(_solved(_flipped(a), _flipped(b), not upper, unitriangular))


@lowers("triangular_solve")
def _solve_keeping(context: Context, b: Tensor, a: Tensor, is_upper: bool, flips: bool, is_unit: bool) -> Any:
    return _solved(_flipped(a) if flips else a, b, is_upper != flips, is_unit), a


@lowers("linalg_cholesky_ex")
def _cholesky(context: Context, a: Tensor, *, upper: bool, check_errors: bool = False) -> tuple[Tensor, Any]:
    a, rows, columns = _flipped(a) if upper else a, a._positions(-2), a._positions(-1)
    for k in _steps(a):
        column = _column(a, k) / _row(_column(a, k), k).sqrt()
        a = columns.eq(k).where(column, (columns > k).where(a - column * _flipped(column), a)).contiguous()
    is_bad, lower = ~(a.diagonal(0, -2, -1) > 0), (rows >= columns).where(a, 0)
    if check_errors:
        context.refuse_if(is_bad, torch.linalg.LinAlgError, "cholesky: the input is not positive-definite")
    return _flipped(lower) if upper else lower, _first(is_bad)


@lowers("cholesky_solve")
def _cholesky_solve(context: Context, b: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    lower = _flipped(factor) if is_upper else factor
    return _solved(_flipped(lower), _solved(lower, b, False), True)


lowers("cholesky")(lambda context, a, is_upper: _cholesky(context, a, upper=is_upper, check_errors=True)[0])
lowers("cholesky_inverse")(
    lambda context, a, is_upper: _cholesky_solve(context, _identity(a, a.shape[-1]), a, is_upper)
)


def _swapped(a: Tensor, k: int, other: Tensor) -> Tensor:
    rows = a._positions(-2)
    return a.gather(-2, rows.eq(k).where(other, rows.eq(other).where(k, rows)).expand(a.shape)).contiguous()


@lowers("linalg_lu_factor_ex")
def _lu(context: Context, a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Any]:
    rows, columns = a._positions(-2), a._positions(-1)
    pivots = Tensor.zeros(*a.shape[:-2], len(_steps(a)), dtype=dtypes.int32, device=a.device)
    for k in _steps(a):
        best = (rows >= k if pivot else rows.eq(k)).where(_column(a, k).abs(), -1).argmax(-2, keepdim=True)
        a, pivots = _swapped(a, k, best), pivots._positions(-1).eq(k).where(best.squeeze(-1) + 1, pivots).contiguous()
        corner = _row(_column(a, k), k)
        factors = _column(a, k) / corner.eq(0).where(1, corner)
        below = columns.eq(k).where(factors, (columns > k).where(a - factors * _row(a, k), a))
        a = (rows > k).where(below, a).contiguous()
    is_bad = a.diagonal(0, -2, -1).eq(0)
    if check_errors:
        context.refuse_if(is_bad, torch.linalg.LinAlgError, "the matrix is singular")
    return a, pivots, _first(is_bad)


def _permutation(lu: Tensor, pivots: Tensor) -> Tensor:
    """The P of `P @ L @ U`."""
    swaps = _identity(lu, lu.shape[-2]).expand(*pivots.shape[:-1], -1, -1)
    for k in _steps(lu):
        swaps = _swapped(swaps, k, _column(pivots, k).unsqueeze(-1) - 1)
    return _flipped(swaps)


@lowers("lu_unpack")
def _unpack(context: Context, lu: Tensor, pivots: Tensor, *wanted: bool) -> tuple[Tensor, Tensor, Tensor]:
    count = len(_steps(lu))
    return (
        _permutation(lu, pivots),
        lu[..., :count].tril(-1) + _identity(lu, lu.shape[-2], count),
        lu[..., :count, :].triu(),
    )


@lowers("linalg_lu_solve")
def _lu_solve(context: Context, lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool = False) -> Tensor:
    if not left:
        return _flipped(_lu_solve(context, lu, pivots, _flipped(b), left=True, adjoint=not adjoint))
    order = _permutation(lu, pivots)
    if adjoint:
        return order.dot(_solved(_flipped(lu), _solved(_flipped(lu), b, False), True, True))
    return _solved(lu, _solved(lu, _flipped(order).dot(b), False, True), True)


@lowers("linalg_inv_ex")
def _inverse(context: Context, a: Tensor, *, check_errors: bool) -> tuple[Tensor, Any]:
    lu, pivots, info = _lu(context, a, check_errors=check_errors)
    return _lu_solve(context, lu, pivots, _identity(a, a.shape[-1]), left=True), info


lowers("linalg_lu")(lambda context, a, pivot: _unpack(context, *_lu(context, a, pivot=pivot)[:2]))


def _reflected(a: Tensor, packed: Tensor, scales: Tensor, k: int) -> Tensor:
    """After the kth of Householder's reflections, as LAPACK stores them."""
    rows = packed._positions(-2)
    vector = (rows > k).where(_column(packed, k), rows.eq(k).cast(a.dtype))
    return a - vector * (_column(scales, k).unsqueeze(-1) * (vector * a).sum(-2, keepdim=True))


def _householder(a: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = a._positions(-2), a._positions(-1)
    scales = Tensor.zeros(*a.shape[:-2], len(_steps(a)), dtype=a.dtype, device=a.device)
    for k in _steps(a):
        corner, rest = _row(_column(a, k), k), (rows > k).where(_column(a, k).square(), 0).sum(-2, keepdim=True)
        length = rest.eq(0).where(corner, -(corner.square() + rest).sqrt().copysign(corner))
        scale = rest.eq(0).where(0, (length - corner) / length)
        scales = scales._positions(-1).eq(k).where(scale.squeeze(-1), scales).contiguous()
        column = (rows > k).where(rest.eq(0).where(0, a / (corner - length)), rows.eq(k).where(length, a))
        a = columns.eq(k).where(column, a).contiguous()
        a = (columns > k).where(_reflected(a, a, scales, k), a).contiguous()
    return a, scales


def _orthogonal(packed: Tensor, scales: Tensor, columns: Any) -> Tensor:
    start = _identity(packed, packed.shape[-2], columns).expand(*packed.shape[:-2], -1, -1)
    steps = reversed(range(int(scales.shape[-1])))
    return functools.reduce(lambda q, k: _reflected(q, packed, scales, k).contiguous(), steps, start)


@lowers("linalg_qr")
def _qr(context: Context, a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, scales = _householder(a)
    count = a.shape[-2] if mode == "complete" else len(_steps(a))
    return _orthogonal(packed, scales, count), packed[..., :count, :].triu()


@lowers("ormqr")
def _times_orthogonal(context: Context, packed: Tensor, scales: Tensor, b: Tensor, is_left: bool, flips: bool) -> Any:
    q = _orthogonal(packed, scales, packed.shape[-2])
    return (_flipped(q) if flips else q).matmul(b, reverse=not is_left)


lowers("geqrf")(lambda _, a: _householder(a))
exemplifies("geqrf")(lambda a: (a.mT.contiguous().mT, a.new_empty(*a.shape[:-2], min(a.shape[-2:]))))
lowers("linalg_householder_product")(lambda _, packed, scales: _orthogonal(packed, scales, packed.shape[-1]))


@composes("linalg_matrix_exp")
def _exponential(a: torch.Tensor) -> torch.Tensor:
    """A series for the matrix halved until it is small, and then as many squarings."""
    if not a.numel():
        return a.clone()
    halvings = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True).log2().ceil().nan_to_num(0, 0, 0).clamp(min=0)
    total = identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    for order in range(18 if a.dtype is torch.float64 else 11, 0, -1):
        total = identity + (a / halvings.exp2()) @ total / order
    for done in range(int(halvings.max())):
        total = torch.where(halvings > done, total @ total, total)
    return total


@functools.cache
def _factors_transpose(op: Operator, *others: tuple[int, ...]) -> bool:
    """Whether the LU that it keeps of a contiguous matrix is the transpose's. Its gradient relies on which it is."""
    results = op(
        torch.tensor([[2.0, 1.0], [0.0, 2.0]], device="cpu"), *(torch.ones(size, device="cpu") for size in others)
    )
    return next(not result[0, 1] for result in results if result.ndim == 2)


def _factored(op: Operator, a: torch.Tensor, *others: tuple[int, ...], checks: bool = False) -> tuple[Any, ...]:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise RuntimeError(f"{op.name()} needs square matrices, not shape {list(a.shape)}")
    flips = a.is_contiguous() and _factors_transpose(op, *others)
    return *torch.linalg.lu_factor_ex(a.mT if flips else a, check_errors=checks), flips


def _signed_diagonal(lu: torch.Tensor, pivots: torch.Tensor) -> torch.Tensor:
    is_in_place = pivots == torch.arange(1, lu.shape[-1] + 1, device=lu.device)
    return torch.where(is_in_place, 1, -1) * lu.diagonal(0, -2, -1)


@composes("_linalg_det")
def _determinant(a: torch.Tensor) -> Any:
    lu, pivots, *_ = _factored(aten._linalg_det.default, a)
    return _signed_diagonal(lu, pivots).prod(-1), lu, pivots


@composes("_linalg_slogdet")
def _log_determinant(a: torch.Tensor) -> Any:
    lu, pivots, *_ = _factored(aten._linalg_slogdet.default, a)
    factors = _signed_diagonal(lu, pivots)
    return factors.sign().prod(-1), factors.abs().log().sum(-1), lu, pivots


@composes("_linalg_solve_ex")
def _solve(a: torch.Tensor, b: torch.Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, info, flips = _factored(aten._linalg_solve_ex.default, a, (2,), checks=check_errors)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = torch.linalg.lu_solve(lu, pivots, b.unsqueeze(-1) if is_vector else b, left=left, adjoint=flips)
    return x.squeeze(-1) if is_vector else x, lu, pivots, info
