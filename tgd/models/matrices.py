"""Products with matrices of floats or of quantised blocks."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeAlias

from tgd.client.collectives import replicated_sum
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Home, Op
from tgd.compiler.kernel.matmuls import FEW_ROWS, LEAST_TERMS, library_types
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.sizes import capacity, product
from tgd.models.formats import BLOCK, FORMATS, pack
from tgd.models.kernels.activations import Rounded, rounded
from tgd.models.kernels.batches import MOST_ROWS, times_batch
from tgd.models.kernels.panels import Panels, SplitPanels
from tgd.models.kernels.parts import joined, parts_of
from tgd.models.kernels.products import Choice, times_floats
from tgd.models.kernels.writing import kernel_target, suits_kernels
from tgd.models.packed import Packed
from tgd.runtime import dtypes
from tgd.runtime.devices import NATIVE_C, Target
from tgd.runtime.dtypes import DType

__all__ = ["BLOCK", "FORMATS", "Matrix", "Packed", "Rows", "pack"]

Matrix: TypeAlias = Tensor | Packed


class Rows:
    """Activations, after an RMS norm if that has `gains`. Each form of them is made once for all its products."""

    def __init__(self, x: Tensor, gains: Tensor | None = None, eps: float = 0.0) -> None:
        self._x, self._gains, self._eps = x, gains, eps
        self._roundings: dict[bool, Rounded] = {}

    @cached_property
    def floats(self) -> Tensor:
        return self._x if self._gains is None else self._x.rmsnorm(eps=self._eps) * self._gains

    @property
    def _inputs(self) -> list[Tensor]:
        return [self._x] if self._gains is None else [self._x, self._gains]

    def _rounded(self, target: Target, has_sums: bool) -> Rounded:
        if has_sums not in self._roundings:
            self._roundings[has_sums] = rounded(self._x, self._gains, self._eps, target, has_sums)
        return self._roundings[has_sums]

    def _with_gradients(self, result: Tensor, in_floats: Callable[..., Tensor], *others: Tensor) -> Tensor:
        """A kernel's result, with the gradients of a function of `floats` and `others` that gives nearly the same.

        That function must hold no activations: a captured call that keeps one alive cannot be replayed.
        """
        eps, count = self._eps, len(self._inputs)

        def plainly(*inputs: Tensor) -> Tensor:
            return in_floats(Rows(inputs[0], inputs[1] if count > 1 else None, eps).floats, *inputs[count:])

        return result._standing_for(plainly, *self._inputs, *others)

    def times(self, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """For a matrix of (outputs, inputs)."""
        result = self.times_packed(matrix) if isinstance(matrix, Packed) else self._times_floats(matrix)
        if result is None:
            return self.floats.linear(matrix.T, bias)
        return result if bias is None else result + bias

    def _times_floats(self, matrix: Tensor) -> Tensor | None:
        rows, target = self._x.shape[:-1], kernel_target(*self._inputs, matrix)
        if not (target and target.format == NATIVE_C and 1 < capacity(rows) <= MOST_ROWS and _is_as_stored(matrix)):
            return self._in_halves(matrix)
        result = times_batch(matrix, self.floats.float().reshape(product(rows), matrix.shape[1]))
        return self._with_gradients(result.reshape(*rows, matrix.shape[0]), lambda x, w: x @ w.T, matrix)

    def _in_halves(self, matrix: Matrix) -> Tensor | None:
        """Many rows go to the tensor cores, rounded to 16 bits."""
        rows, half = capacity(self._x.shape[:-1]), prompt_type(matrix, matrix.device)
        if not half or rows <= FEW_ROWS or rows * capacity(matrix.shape) < LEAST_TERMS:
            return None
        weights = matrix.unpack() if isinstance(matrix, Packed) else matrix
        if self._x.requires_grad or weights.requires_grad:
            return None
        return self.floats.cast(half).dot(weights.cast(half).flatten(0, -2).T, dtypes.float32)

    def times_packed(self, matrix: Packed) -> Tensor | None:
        """The product in 8 or 16 bits, with all of a stack's outputs side by side. None if it has to be in float32."""
        if (result := self._in_halves(matrix)) is not None:
            return result
        if not ((panels := matrix.panels) and suits_kernels(*self._inputs)):
            return None
        result = self._times_panels(panels) if isinstance(panels, Panels) else self._times_parts(panels)
        return self._with_gradients(result, lambda x: x @ matrix.unpack().flatten(0, -2).T)

    def _times_panels(self, panels: Panels) -> Tensor:
        return panels.multiply(self._rounded(self._x.device.info.target, not panels.is_fused))

    def _times_parts(self, matrix: SplitPanels) -> Tensor:
        if matrix.axis == 0:
            return joined([rows._times_panels(part) for rows, part in zip(self._replicas, matrix.parts)], -1)
        inputs = parts_of(self.floats, -1, [part.inputs for part in matrix.parts])
        return replicated_sum([Rows(x)._times_panels(part) for x, part in zip(inputs, matrix.parts)])

    @cached_property
    def _replicas(self) -> list[Rows]:
        x, gains = self._x.shard(self._x.device), self._gains
        return [Rows(x.to(device), None if gains is None else gains.to(device), self._eps) for device in x.device]

    def times_chosen(self, stack: Matrix, chosen: Tensor) -> Tensor:
        """The products, as (..., k, outputs), with the (..., k) `chosen` of a stack of (matrices, outputs, inputs).

        The rows are (..., k, inputs), or (..., 1, inputs) for all k. A number outside the stack gives zeros, and no
        other may be chosen twice among the k.
        """
        (matrices, outputs, inputs), target = map(int, stack.shape), kernel_target(*self._inputs)
        if self._x.shape not in [(*chosen.shape[:-1], k, inputs) for k in (1, chosen.shape[-1])]:
            raise ValueError(f"rows of {self._x.shape} do not fit a choice of {chosen.shape} from {stack.shape}")
        if target and isinstance(stack, Tensor) and kernel_target(stack):
            rows = self.floats.float().reshape(product(self._x.shape[:-1]), inputs)
            result = times_floats(stack, rows, Choice.of(chosen, matrices))
        elif target and isinstance(stack, Packed) and isinstance(stack.panels, Panels) and not outputs % target.lanes:
            result = stack.panels.multiply_chosen(self._rounded(target, True), Choice.of(chosen, matrices))
        else:
            return _times_chosen(stack, self.floats, chosen)
        return self._with_gradients(result.reshape(*chosen.shape, outputs), partial(_times_chosen, stack), chosen)


def _is_as_stored(matrix: Tensor) -> bool:
    """A kernel would need a copy of any other, such as a transposed one."""
    return storage_of(matrix._node).op is Op.BUFFER


def _times_chosen(stack: Matrix, x: Tensor, chosen: Tensor) -> Tensor:
    """In Tensor code, which any device runs, and which has gradients. Out of range, an index gives zeros."""
    matrices, outputs, inputs = map(int, stack.shape)
    if (most := capacity(chosen.shape)) <= matrices:
        return (stack[(chosen < 0).where(matrices, chosen)] * x.unsqueeze(-2)).sum(-1)
    # Rows are sorted into tiles, each for one matrix. A matrix leaves less than a tile empty, so however the rows
    # choose, there are at most twice as many tiles as matrices, and three times as many places as rows.
    height = 1 << (-(-most // matrices) - 1).bit_length()
    tiles, rows = most // height + matrices, Tensor.arange(most, device=x.device)
    is_chosen = (chosen.flatten() + 1)[rows].unsqueeze(1) == Tensor.arange(1, matrices + 1, device=x.device)
    needed = (is_chosen.sum(0) + (height - 1)) // height
    ends, nowhere = needed.cumsum(0), tiles * height
    places = is_chosen.where((ends - needed) * height + is_chosen.cumsum(0) - 1, nowhere).min(1).int()
    owners = (Tensor.arange(tiles, device=x.device).unsqueeze(1) >= ends).sum(1)
    sources = Tensor.full(nowhere + 1, most, device=x.device).scatter(0, places, rows)[:-1]
    sources = sources // chosen.shape[-1] if x.shape[-2] == 1 else sources
    tiled = x.reshape(product(x.shape[:-1]), inputs)[sources].reshape(tiles, height, inputs)
    products = (tiled @ stack[owners].transpose(1, 2)).flatten(0, 1)
    return products[places[: product(chosen.shape)]].reshape(*chosen.shape, outputs)


def prompt_type(matrix: Matrix, home: Home) -> DType | None:
    """The 16-bit float in which many rows are multiplied by such a matrix, if these devices' library has one."""
    devices = home if isinstance(home, tuple) else (home,)
    choices = (dtypes.bfloat16, dtypes.float16) if isinstance(matrix, Packed) else (matrix.dtype,)
    taken = (dtype for dtype in choices if all(dtype in library_types(device.info.target) for device in devices))
    return next((dtype for dtype in taken if dtype.is_half), None)
