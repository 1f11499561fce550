"""A model in stages on several devices, which all work at once, each on another slice of the batch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

from tgd.client.lazy.tracing import TRACER
from tgd.client.tensor import Tensor
from tgd.client.tensor.base import Devices, pick_device
from tgd.compiler.ir.ops import Op
from tgd.compiler.shard.pieces import even_sizes
from tgd.nn.state import get_parameters

Layer: TypeAlias = Callable[[Tensor], Tensor]


class _Pass(NamedTuple):
    """One stage's forward or backward pass over one micro-batch."""

    turn: int
    stage: int
    micro_batch: int
    is_backward: bool


class Pipeline:
    """A chain of `stages`, each on its own one of `devices`. A stage is a layer or a list of layers.

    It moves each stage's tensors to that stage's device, so make the optimizer afterwards. A stage that is given a list
    of devices is replicated on them, and splits each micro-batch among them. A batch is cut along its first axis into
    `micro_batches` slices, which go through the stages one behind the other.
    """

    def __init__(
        self, stages: Sequence[Layer | Sequence[Layer]], devices: Sequence[Devices], micro_batches: int = 8
    ) -> None:
        if not isinstance(stages, Sized) or not isinstance(devices, Sized):
            raise TypeError("a pipeline takes a list of stages and a list of devices")
        if not stages or len(stages) != len(devices):
            raise ValueError(f"a pipeline needs a device for each stage, not {len(devices)} for {len(stages)}")
        if operator.index(micro_batches) < 1:
            raise ValueError(f"a pipeline needs at least one micro-batch, not {micro_batches}")
        self.stages = list(stages)
        self.devices = tuple(map(pick_device, devices))
        self.micro_batches = micro_batches
        owners: dict[int, int] = {}
        for number, stage in enumerate(self.stages):
            if not all(map(callable, _layers(stage))):
                raise TypeError(f"stage {number} is neither a function of a tensor nor a list of such layers")
            for tensor in get_parameters(stage):
                if self.devices[first := owners.setdefault(id(tensor), number)] != self.devices[number]:
                    raise ValueError(f"stages {first} and {number} share {tensor!r}, which can be on only one's device")
        for stage, device in zip(self.stages, self.devices):
            for tensor in get_parameters(stage):
                tensor.to_(device).realize()  # one at a time, since the device that makes them may not hold them all

    def __call__(self, x: Tensor) -> Tensor:
        """The last stage's output for the whole batch, which may have fewer samples than there are micro-batches."""
        _check_batch(x)
        outputs = []
        for number, flowing in enumerate(self._cut(x, 0, min(self.micro_batches, len(x)))):
            for stage in range(len(self.stages)):
                flowing = self._forward(stage, self._arrive(flowing, stage, stage + number))
            outputs.append(flowing.contiguous())
        return outputs[0].cat(*outputs[1:])

    def backward(self, x: Tensor, target: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Adds the gradient of the batch's loss to each parameter's `grad`, and returns that loss.

        `loss(output, target)` gives a micro-batch's mean loss, and the batch's loss is the mean over all samples.
        `x` and `target` get no gradient.
        """
        _check_batch(x)
        _check_batch(target)
        if len(target) != len(x):
            raise ValueError(f"inputs of shape {x.shape} and targets of shape {target.shape} differ in their batch")
        last = len(self.stages) - 1
        flowing = self._cut(x.detach(), 0, self.micro_batches)
        targets = self._cut(target.detach(), last, self.micro_batches)
        parameters = [get_parameters(stage) for stage in self.stages]
        kept: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # the input and output of each forward pass
        gradients: dict[int, Tensor | None] = {}  # on their way back, by micro-batch
        total = Tensor.zeros((), device=self.devices[last])
        for turn, stage, number, is_backward in _passes(len(self.stages), self.micro_batches):
            if not is_backward:
                given = self._arrive(flowing[number].detach(), stage, turn)
                if flowing[number].requires_grad:
                    given.requires_grad_()
                output = self._forward(stage, given)
                if stage == last:
                    share = len(targets[number]) / len(x)
                    output = _scalar(loss(output, self._arrive(targets[number], stage, turn))) * share
                    total = _in_turn(total + output.detach(), turn)
                    gradients[number] = output.ones_like()
                kept[stage, number], flowing[number] = (given, output), output
                continue
            given, output = kept.pop((stage, number))
            if (gradient := gradients[number]) is not None and output.requires_grad:
                gradient = self._arrive(gradient, stage, turn) if stage < last else gradient
                _accumulate(output, gradient, parameters[stage], turn)
            gradients[number] = None if given.grad is None else _in_turn(given.grad, turn)
        found = [tensor.grad for tensors in parameters for tensor in tensors if tensor.grad is not None]
        if not found:
            raise ValueError("no gradient reaches the pipeline's stages: make an optimizer for their parameters first")
        del flowing, gradients, given, output, gradient  # what is still held would keep its memory
        return total if TRACER.get() else total.realize(*found)

    def _cut(self, batch: Tensor, stage: int, count: int) -> list[Tensor]:
        if len(batch) < count:
            raise ValueError(f"a batch of shape {batch.shape} cannot be cut into {count} micro-batches")
        return list(batch.to(self.devices[stage]).split(even_sizes(len(batch), count)))

    def _arrive(self, x: Tensor, stage: int, turn: int) -> Tensor:
        device = self.devices[stage]
        return _in_turn(x.shard(device, 0) if isinstance(device, tuple) else x.to(device), turn)

    def _forward(self, stage: int, x: Tensor) -> Tensor:
        for layer in _layers(self.stages[stage]):
            x = layer(x)
        if not isinstance(x, Tensor):
            raise TypeError(f"a stage has to return one tensor, and stage {stage} has returned a {type(x).__name__}")
        return x


def _passes(stages: int, micro_batches: int) -> list[_Pass]:
    """One forward pass and one backward pass by turns, so that few micro-batches are under way at any time.

    The stages before the last keep one more under way than they have to. They then have work while data travels.
    """
    passes = []
    for stage in range(stages):
        lag = 2 * (stages - stage) + 1 if stage < stages - 1 else 1
        for number in range(micro_batches):
            turn = stage + 2 * number
            passes += [_Pass(turn, stage, number, False), _Pass(turn + lag, stage, number, True)]
    return sorted(passes)


def _accumulate(output: Tensor, gradient: Tensor, parameters: list[Tensor], turn: int) -> None:
    """`backward` alone would compute the earlier gradients at once, or fuse all of the sums into the last."""
    earlier = [tensor.grad for tensor in parameters]
    for tensor in parameters:
        tensor.grad = None
    output.backward(gradient)
    for tensor, before in zip(parameters, earlier):
        if (new := tensor.grad) is None:
            tensor.grad = before
        else:
            tensor.grad = _in_turn(new if before is None else before + new, turn)


def _in_turn(x: Tensor, turn: int) -> Tensor:
    """The same value, stored. What uses it runs after the work of all earlier turns."""
    return x._apply(Op.CONTIGUOUS, turn)


def _layers(stage: Any) -> Sequence[Layer]:
    return stage if isinstance(stage, list | tuple) else [stage]


def _check_batch(batch: Tensor) -> None:
    if not isinstance(batch, Tensor):
        raise TypeError(f"a pipeline takes a batch as a Tensor, not as a {type(batch).__name__}")
    if not batch.ndim or not len(batch):
        raise ValueError(f"a batch of shape {batch.shape} has no samples to cut into micro-batches")


def _scalar(loss: Tensor) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(f"a loss has to be a tensor of one element, not {loss!r}")
    return loss.reshape()
