"""Linear layers and norms, each of which knows its name in transformers and the weights that are stored under it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from tgd.client.tensor import Tensor
from tgd.models.matrices import Matrix, Packed, Rows
from tgd.models.weights import Home, Weights


class Layer:
    """A part of a model, which may have others as attributes or in lists."""

    def parts(self) -> Iterator[Layer]:
        """Itself, and those in it at any depth."""
        yield self
        for value in vars(self).values():
            for part in value if isinstance(value, list) else (value,):
                if isinstance(part, Layer):
                    yield from part.parts()

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        """Its own weights, with the names, layout and values that a checkpoint of transformers has."""
        return iter(())


class Projection(Layer):
    """A linear module of transformers, as an adapter sees it.

    Over several devices, it is split by outputs (axis 0) or by inputs (axis 1), in whole units such as heads. With no
    axis, the adapter's term is whole on each device.
    """

    is_transposed = False  # stored as (inputs, outputs)
    is_router = False  # which is no nn.Linear in transformers

    def __init__(self, name: str, shape: tuple[int, int], home: Home, axis: int | None = None, unit: int = 1) -> None:
        self.name, (self.outputs, self.inputs) = name, shape
        self.device, self.axis, self.unit = home, axis, unit
        self.adapter: Callable[[Tensor], Tensor] | None = None

    def adapted(self, product: Tensor, x: Rows, first: int = 0) -> Tensor:
        """The product of `x` with the weights, or with some of their outputs from the `first` on, and the adapter's."""
        if self.adapter is None:
            return product
        term, count = self.adapter(x.floats), product.shape[-1]
        return product + (term if count == self.outputs else term.narrow(-1, first, count))


class Linear(Projection):
    def __init__(
        self,
        weights: Weights,
        name: str,
        shape: tuple[int, int],
        home: Home,
        axis: int | None = None,
        unit: int = 1,
        has_bias: bool = False,
    ) -> None:
        super().__init__(weights.prefix + name, shape, home, axis, unit)
        self.weight = weights.matrix(f"{name}.weight", shape, home, axis, unit)
        has_bias &= f"{name}.bias" in weights  # one that is not stored is zero
        self.bias = weights.take(f"{name}.bias", shape[:1], home, None if axis else 0, unit) if has_bias else None

    def __call__(self, x: Tensor | Rows) -> Tensor:
        x = x if isinstance(x, Rows) else Rows(x)
        return self.adapted(x.times(self.weight, self.bias), x)

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        yield f"{self.name}.weight", self.weight
        if self.bias is not None:
            yield f"{self.name}.bias", self.bias


class Fused(Projection):
    """Matrices that take the same input, and are stored one below the other. Each is split over devices by itself."""

    def __init__(self, weights: Weights, name: str, parts: Sequence[tuple[int, int]], inputs: int, home: Home) -> None:
        """`parts` has the outputs of each, and the unit in which it is split."""
        *self._firsts, outputs = accumulate((count for count, _ in parts), initial=0)
        super().__init__(weights.prefix + name, (outputs, inputs), home)
        self.weights = [
            weights.matrix(f"{name}.weight", (outputs, inputs), home, 0, unit, rows=range(first, first + count))
            for first, (count, unit) in zip(self._firsts, parts)
        ]

    def __call__(self, x: Rows) -> list[Tensor]:
        return [self.adapted(x.times(weight), x, first) for weight, first in zip(self.weights, self._firsts)]

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        parts = (gathered(weight.unpack() if isinstance(weight, Packed) else weight) for weight in self.weights)
        yield f"{self.name}.weight", Tensor.cat(*parts)


class Norm(Layer):
    """An RMS norm. Its gains are the stored weights plus `offset`, which is added once, in float32."""

    def __init__(self, weights: Weights, name: str, size: int, eps: float, home: Home, offset: float = 0) -> None:
        stored = weights.take(f"{name}.weight", (size,), home)
        self.name, self.eps, self._offset, self._stored_type = weights.prefix + name, eps, offset, stored.dtype
        self.weight = (stored.float() + offset).contiguous() if offset else stored

    def __call__(self, x: Tensor) -> Tensor:
        return self.rows(x).floats

    def rows(self, x: Tensor) -> Rows:
        return Rows(x, self.weight, self.eps)

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        weight = (self.weight - self._offset).cast(self._stored_type) if self._offset else self.weight
        yield f"{self.name}.weight", weight


def gathered(tensor: Tensor) -> Tensor:
    """Whole, on the first of its devices."""
    return tensor.to(tensor.device[0]) if isinstance(tensor.device, tuple) else tensor
