"""A step that is a matrix product, as calls of cuBLASLt.

That library is column-major. There a row-major matrix is its own transpose, so it is asked for `right.T @ left.T`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import msgspec

from tgd.runtime import dtypes
from tgd.runtime.backends.cuda.cublas import Blas, Operand, Plan
from tgd.runtime.backends.interface import Frame
from tgd.runtime.errors import CompileError, DeviceError
from tgd.runtime.expr import evaluate, variables
from tgd.runtime.items import Symbol
from tgd.runtime.matmuls import MAX_CALLS, Matmul, Matrix
from tgd.runtime.wire.commands import Launch

_BEST_ALIGNMENT = 256


class MatmulModule:
    """A program in the format of `runtime/matmuls.py`."""

    def __init__(self, blas: Blas, source: str) -> None:
        self.blas = blas
        try:
            self.by_name = {each.name: each for each in msgspec.json.Decoder(Matmul).decode_lines(source)}
        except (msgspec.MsgspecError, RecursionError) as error:
            raise CompileError(f"{source[:80]!r} is no list of matrix products: {error}") from None


class MatmulCall:
    def __init__(self, launch: Launch, program: MatmulModule) -> None:
        if (matmul := program.by_name.get(launch.name)) is None:
            raise CompileError(f"has no product {launch.name!r} in that program")
        self.launch, self._matmul, self._blas = launch, matmul, program.blas
        self._matrices = matmul.result, matmul.right, matmul.left
        self._slots = [arg for arg in launch.args if isinstance(arg, int)]
        self._scalars = dict(zip(matmul.variables, (arg for arg in launch.args if not isinstance(arg, int))))
        if len(self._scalars) < len(matmul.variables) or not all(
            0 <= m.argument < len(self._slots) for m in self._matrices
        ):
            raise DeviceError(f"cannot launch {launch.name}: it takes more arguments")
        shape = matmul.rows, matmul.columns, matmul.depth, *matmul.batch
        names = {
            variable.name for size in (*shape, *(m.offset for m in self._matrices)) for variable in variables(size)
        }
        # The library picks its kernels by sizes and alignment, and a graph cannot change their number.
        self.is_fixed = not any(isinstance(self._scalars.get(name), Symbol) for name in names)
        self._calls: list[tuple[Plan, list[int]]] = []

    @property
    def is_empty(self) -> bool:
        return not self._calls

    def bind(self, frame: Frame) -> None:
        try:
            self._calls = self._calls_on(frame)
        except ValueError as error:
            raise DeviceError(f"cannot launch {self.launch.name}: {error}") from None

    def enqueue(self, stream: Any) -> None:
        for plan, addresses in self._calls:
            plan.enqueue(stream, *addresses)

    def _calls_on(self, frame: Frame) -> list[tuple[Plan, list[int]]]:
        matmul = self._matmul
        values = {
            name: int.from_bytes(arg, "little", signed=True)
            if isinstance(arg, bytes)
            else int(arg.resolve(frame.values))
            for name, arg in self._scalars.items()
        }
        rows, columns, depth, *batch = (
            evaluate(size, values) for size in (matmul.rows, matmul.columns, matmul.depth, *matmul.batch)
        )
        if min(rows, columns, *batch) < 1:
            return []
        if math.prod(batch[1:]) > MAX_CALLS:
            raise ValueError(f"its batch of {batch} takes over {MAX_CALLS} calls")
        operands, starts = [], []
        for matrix, shape in zip(self._matrices, ((rows, columns), (depth, columns), (rows, depth))):
            slot, offset, itemsize = self._slots[matrix.argument], evaluate(matrix.offset, values), _itemsize(matrix)
            reach = sum(
                (size - 1) * step
                for size, step in zip((*shape, *batch), matrix.strides + matrix.batch_strides, strict=True)
            )
            if offset < 0 or (offset + reach + 1) * itemsize > frame.sizes[slot]:
                raise ValueError(f"a matrix of {shape} does not fit its buffer")
            starts.append(frame.memories[slot].address + frame.offsets[slot] + offset * itemsize)
            operands.append(_transposed(matrix, shape, starts[-1]))
        plan = self._blas.plan(*operands, batch[0] if batch else 1, matmul.allows_tf32)
        places = itertools.product(*map(range, batch[1:]))
        return [(plan, [start + _distance(m, place) for m, start in zip(self._matrices, starts)]) for place in places]


def _itemsize(matrix: Matrix) -> int:
    return dtypes.BY_NAME[matrix.dtype].itemsize


def _distance(matrix: Matrix, place: Sequence[int]) -> int:
    return _itemsize(matrix) * sum(index * step for index, step in zip(place, matrix.batch_strides[1:]))


def _transposed(matrix: Matrix, shape: tuple[int, int], address: int) -> Operand:
    is_row_major = matrix.strides[1] == 1
    inner, outer = shape[::-1] if is_row_major else shape
    leading = matrix.strides[0 if is_row_major else 1]
    alignment = math.gcd(
        _BEST_ALIGNMENT, address, *(step * _itemsize(matrix) for step in (leading, *matrix.batch_strides))
    )
    return Operand(matrix.dtype, inner, outer, leading, (*matrix.batch_strides, 0)[0], not is_row_major, alignment)
