"""The loss of connectionist temporal classification, by which speech models are trained.

A path goes through the target's labels with a blank around each. At each frame it stays, moves on by one place, or
skips a blank between two labels that differ. The loss sums over all paths, a frame at a time, and autograd follows it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor
from torch.nn import functional

from tgd.torch.operators.table import aten, replaces

_NEVER = -1e30  # the logarithm of no chance. Infinity would make gradients NaN.


@replaces("_ctc_loss")
def _ctc_loss(
    log_chances: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int = 0, zeroes_infinity: bool = False
) -> tuple[Tensor, Tensor]:
    if isinstance(log_chances, FakeTensor):  # it reads the lengths, so a compiled graph has to break here
        raise DynamicOutputShapeException(aten._ctc_loss.default)
    device, (duration, batch, _) = log_chances.device, log_chances.shape
    frames, lengths = torch.as_tensor(frames, device="cpu"), torch.as_tensor(lengths, device="cpu")
    if not len(frames) == len(lengths) == batch or min(frames.min(), lengths.min()) < 0 or frames.max() > duration:
        raise RuntimeError(f"ctc_loss expects {batch} target lengths, and as many input lengths of 0 to {duration}")
    labels = _between_blanks(targets.to(device), lengths, blank)
    places, frames, ends = torch.arange(labels.shape[1], device=device), frames.to(device), 2 * lengths.to(device)
    may_skip = labels != functional.pad(labels, (2, 0), value=blank)[:, :-2]
    is_heard = (torch.arange(duration, device=device)[:, None] < frames)[..., None]
    heard = torch.where(is_heard, log_chances.to(torch.promote_types(log_chances.dtype, torch.float32)), _NEVER)
    scores = heard.gather(2, labels.expand(duration, -1, -1)).clamp(min=_NEVER)
    paths = scores.new_zeros(labels.shape).masked_fill(places > 0, _NEVER)
    for score, goes_on in zip(scores, is_heard):
        before = functional.pad(paths, (2, 0), value=_NEVER)
        ways = torch.stack([paths, before[:, 1:-1], torch.where(may_skip, before[:, :-2], _NEVER)])
        paths = torch.where(goes_on, ways.logsumexp(0) + score, paths)
    losses = -torch.where((places == ends[:, None]) | (places == ends[:, None] - 1), paths, _NEVER).logsumexp(1)
    # PyTorch's gradient also has that of the chances' sum, which `log_softmax` takes out again.
    losses = losses + ((total := heard.exp().sum((0, 2))) - total.detach())
    return torch.where(losses > -_NEVER / 2, torch.inf, losses).to(log_chances.dtype), paths


def _between_blanks(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """`targets` has a row for each sequence, or all of them end to end."""
    longest = int(lengths.max())
    if (longest if targets.ndim > 1 else int(lengths.sum())) > targets.shape[-1]:
        raise RuntimeError(f"ctc_loss has targets of shape {list(targets.shape)}, too few for {lengths.tolist()}")
    is_label = torch.arange(targets.shape[1] if targets.ndim > 1 else longest, device="cpu") < lengths[:, None]
    is_label = is_label.to(targets.device)
    labels = targets.new_full((len(lengths), 2 * is_label.shape[1] + 1), blank, dtype=torch.long)
    if targets.ndim > 1:
        labels[:, 1::2] = torch.where(is_label, targets, blank)
    elif longest:
        labels[:, 1::2].masked_scatter_(is_label, targets.long())
    return labels
