"""Optimizers, with PyTorch's arithmetic. All of their state is tensors, so a jitted step replays it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from tgd.client.lazy.plans import lock_of
from tgd.client.lazy.values import split_of
from tgd.client.tensor import Tensor
from tgd.nn.state import Extras, get_state_dict, load_state_dict
from tgd.runtime import dtypes

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm_"]

_SHORT = 1024  # elements of a vector, such as a bias, whose state is not worth splitting into unequal parts


class Optimizer(ABC):
    """Trains those of `params` that are floats and not frozen. The rest, like running averages, it realizes.

    A parameter of 16 bits has a float32 copy in `masters`, by its number, where steps too small for it add up.
    """

    def __init__(self, params: Iterable[Tensor], lr: float | Tensor, shard_state: bool = False) -> None:
        """With `shard_state`, each device keeps the state of, and updates, only its part of a replicated parameter."""
        self.shard_state = shard_state
        self._per_param: list[list[Tensor]] = []
        tensors = list({id(tensor): tensor for tensor in params}.values())
        for tensor in tensors:
            if tensor.requires_grad is not False and tensor.dtype.is_float and not tensor._own()._requires_grad:
                tensor.requires_grad_(False).requires_grad_()  # one made from another, as by `to`, becomes a leaf
        self.params = [tensor for tensor in tensors if tensor.requires_grad]
        self.buffers = [tensor for tensor in tensors if not tensor.requires_grad]
        if not self.params:
            raise ValueError("an optimizer needs at least one tensor to train")
        if not isinstance(lr, Tensor) and not lr >= 0:
            raise ValueError(f"a learning rate is 0 or more, not {lr}")
        self._lr = lr if isinstance(lr, Tensor) else Tensor(float(lr), self.params[0].device, requires_grad=False)
        self.masters = Extras()
        Tensor.realize(*tensors)
        if masters := [self._master(number) for number, param in enumerate(self.params) if param.dtype.is_half]:
            Tensor.realize(*masters)

    @property
    def lr(self) -> Tensor:
        """The learning rate. Set it to a number, or `assign` to it, at any time: a jitted step needs no new capture."""
        return self._lr

    @lr.setter
    def lr(self, rate: float | Tensor) -> None:
        if rate is not self._lr:
            self._lr.assign(rate.reshape(self._lr.shape) if isinstance(rate, Tensor) else rate)

    def zero_grad(self) -> None:
        """Sets each parameter's gradient to None."""
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        """Updates each parameter that has a gradient."""
        graded = [(number, param, grad) for number, param in enumerate(self.params) if (grad := param.grad) is not None]
        if not graded:
            raise ValueError("no parameter has a gradient: call backward() before step()")
        with lock_of(self.params[0]._node):  # no checkpoint is to hold half of a step
            self._advance()
            rate = self._lr.detach().reshape().cast(_state_type(self._lr))
            for number, param, grad in graded:
                self._update(number, grad, rate.to(param.device))
        Tensor.realize(*self.params, *self.buffers, *get_state_dict(self._state()).values())

    def _update(self, number: int, grad: Tensor, rate: Tensor) -> None:
        param = self.params[number]
        masters = [self._master(number)] if param.dtype.is_half else []
        for state in (*masters, *(states[number] for states in self._per_param)):
            if state.device != param.device:  # the parameter has been moved
                state.replace(self._laid_out(state, param))
        if (axis := self._state_axis(param)) is not None and (masters or self._per_param):
            param.grad = grad = grad.shard(param.device, axis)  # if nothing holds the whole, no device needs it
        grad = grad.cast(_state_type(param))
        if not masters:
            param.assign(self._updated(number, param.detach(), grad, rate).cast(param.dtype))
            return
        # Where the copy does not round to the weight, the weight has been set since the last step, and it counts.
        weight, [master] = param.detach(), masters
        value = master.cast(weight.dtype).eq(weight).where(master, weight.float())
        param.assign(master.assign(self._updated(number, value, grad, rate).float()).cast(param.dtype))

    def _master(self, number: int) -> Tensor:
        if str(number) not in self.masters:
            param = self.params[number]
            self.masters[str(number)] = self._laid_out(param.detach().float(), param).requires_grad_(False)
        return self.masters[str(number)]

    def state_dict(self) -> dict[str, Tensor]:
        """The learning rate and the running state as they are now, fit for `tgd.save`."""
        return {name: tensor.clone() for name, tensor in get_state_dict(self._state()).items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the learning rate and the running state from what `state_dict` gave."""
        load_state_dict(self._state(), state_dict)

    def _state(self) -> dict[str, object]:
        return {"lr": self._lr, "masters": self.masters}

    def _owners(self) -> dict[int, Tensor]:
        """By the id of each piece of state that is laid out after a parameter: that parameter."""
        owners = {id(state): param for states in self._per_param for state, param in zip(states, self.params)}
        return owners | {id(master): self.params[int(number)] for number, master in self.masters.items()}

    def _zeros(self) -> list[Tensor]:
        """A new piece of state for each parameter."""
        zeros = (self._laid_out(param.zeros_like(dtype=_state_type(param)), param) for param in self.params)
        self._per_param.append([state.requires_grad_(False) for state in zeros])
        return self._per_param[-1]

    def _laid_out(self, state: Tensor, param: Tensor) -> Tensor:
        axis = self._state_axis(param)
        return state.shard_like(param) if axis is None else state.shard(param.device, axis)

    def _state_axis(self, param: Tensor) -> int | None:
        """The axis that `shard_state` splits. Equal parts come first, since all devices can then share one program."""
        if not (self.shard_state and isinstance(param.device, tuple)) or split_of(param.realize()._node):
            return None
        sizes = [int(size) for size in param.shape]
        if even := [axis for axis, size in enumerate(sizes) if size % len(param.device) == 0]:
            return even[0]
        return sizes.index(max(sizes)) if len(sizes) > 1 or sum(sizes) > _SHORT else None

    def _advance(self) -> None:  # noqa: B027 (optional)
        """Called once at each step, before the updates."""

    @abstractmethod
    def _updated(self, number: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        """The next value of a parameter."""


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum and weight decay, as in PyTorch."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        shard_state: bool = False,
    ) -> None:
        super().__init__(params, lr, shard_state)
        self.momentum, self.weight_decay, self.nesterov = momentum, weight_decay, nesterov
        self.velocity = self._zeros() if momentum else []

    def _state(self) -> dict[str, object]:
        return super()._state() | {"velocity": self.velocity}

    def _updated(self, number: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        if self.weight_decay:
            grad = grad + self.weight_decay * value
        if self.momentum:
            velocity = self.velocity[number].assign(self.momentum * self.velocity[number] + grad)
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return value - rate * grad


class Adam(Optimizer):
    """Adam, as in PyTorch, whose `betas` are `b1` and `b2` here. `weight_decay` is added to the gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        shard_state: bool = False,
    ) -> None:
        if not (0 <= b1 < 1 and 0 <= b2 < 1):
            raise ValueError(f"b1 and b2 are from 0 up to 1, not {b1} and {b2}")
        super().__init__(params, lr, shard_state)
        self.b1, self.b2, self.eps, self.weight_decay = b1, b2, eps, weight_decay
        self.m, self.v = self._zeros(), self._zeros()
        self.steps = Tensor(0, self._lr.device, requires_grad=False)
        # A parameter's own count of steps leaves out those at which it had no gradient.
        self.skipped = Extras(steps=Tensor([0] * len(self.params), self._lr.device, requires_grad=False))

    def _state(self) -> dict[str, object]:
        return super()._state() | {"steps": self.steps, "skipped": self.skipped, "m": self.m, "v": self.v}

    def _advance(self) -> None:
        self.steps += 1
        if any(idle := [int(param.grad is None) for param in self.params]):
            self.skipped["steps"] += idle

    def _updated(self, number: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        return self._adapted(number, value, grad + self.weight_decay * value if self.weight_decay else grad, rate)

    def _adapted(self, number: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        m = self.m[number].assign(self.b1 * self.m[number] + (1 - self.b1) * grad)
        v = self.v[number].assign(self.b2 * self.v[number] + (1 - self.b2) * grad * grad)
        # 1 - b**steps, without the cancellation.
        steps = (self.steps - self.skipped["steps"]).to(value.device).cast(value.dtype)
        corrections = (-(steps * (math.log(b) if b else -math.inf)).expm1() for b in (self.b1, self.b2))
        first, second = (each.contiguous().narrow(0, number, 1).reshape() for each in corrections)
        return value - rate / first * m / (v.sqrt() / second.sqrt() + self.eps)


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the weights themselves, and stays out of the running averages."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        shard_state: bool = False,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, shard_state)

    def _updated(self, number: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        return self._adapted(number, value * (1 - rate * self.weight_decay), grad, rate)


def clip_grad_norm_(params: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients down to a joint norm of at most `max_norm`, and returns the norm that they had."""
    tensors = [params] if isinstance(params, Tensor) else list({id(tensor): tensor for tensor in params}.values())
    graded = [(tensor, grad) for tensor in tensors if (grad := tensor.grad) is not None]
    if not graded:
        return Tensor(0.0)
    home = graded[0][1].device
    total = Tensor.stack(*(grad.cast(_state_type(grad)).norm(norm_type).to(home) for _, grad in graded)).norm(norm_type)
    scale = (max_norm / (total + 1e-6)).minimum(1)
    for tensor, grad in graded:
        tensor.grad = (grad.cast(_state_type(grad)) * scale.to(grad.device)).cast(grad.dtype)
    return total


def _state_type(tensor: Tensor) -> dtypes.DType:
    return dtypes.promote(tensor.dtype, dtypes.float32)
