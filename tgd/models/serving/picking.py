"""From a batch's logits to its tokens: biases, penalties, masks and the draw, each a small graph of its own.

A batch replays only those that one of its sequences needs. The other rows get settings that change nothing.
"""

from __future__ import annotations

import hashlib
from collections import abc
from typing import Any

import numpy as np

from tgd.client.cluster import Device
from tgd.client.cluster.events.spans import spanned
from tgd.client.jit import jit
from tgd.client.tensor import Tensor
from tgd.models.formats import Array
from tgd.models.sampling import Sampling, draw, likeliest
from tgd.models.serving.requests import Sequence
from tgd.runtime import dtypes

_NO_PENALTIES = 1.0, 0.0, 0.0
_FULL_TALLY = (1 << 16) - 1


class PickingGraphs:
    def __init__(self) -> None:
        steps: list[abc.Callable[..., Any]] = [_add, _penalise, _scale, _mask, likeliest, draw]
        graphs = (spanned(mark="token")(jit(step)) for step in steps)
        self.add, self.penalise, self.scale, self.mask, self.likeliest, self.draw = graphs


class Picker:
    """Picks the tokens of one batch, step after step. What does not change between them is uploaded once."""

    def __init__(
        self, graphs: PickingGraphs, sequences: abc.Sequence[Sequence], rows: int, vocabulary: int, device: Device
    ) -> None:
        self._graphs, self._sequences, self._device = graphs, sequences, device
        self._shape = rows, vocabulary
        self._bias = self._upload(self._biases()) if any(each.request.logit_bias for each in sequences) else None
        self._tally: Tensor | None = None
        if any(each.penalties != _NO_PENALTIES for each in sequences):
            self._penalties = self._by_rows([each.penalties for each in sequences], _NO_PENALTIES)
            self._tally = self._upload(self._tallies())
        self._picked: Tensor | None = None

    def pick(self, logits: Tensor, best: Tensor, positions: abc.Sequence[int]) -> Tensor:
        """The tokens for these positions, as (rows, 1). `best` has the likeliest ones by the plain logits."""
        graphs, sequences, ranked = self._graphs, self._sequences, logits
        changes = self._changes() if any(each.has_changes for each in sequences) else None
        if self._bias is not None:
            logits = graphs.add(logits, self._bias)
        if changes is not None:
            logits = graphs.add(logits, self._upload(changes[:, 0]))
        if self._tally is not None:
            added = self._upload(np.full((self._shape[0], 1), -1, np.int32)) if self._picked is None else self._picked
            logits, best, self._tally = graphs.penalise(logits, self._tally, added, self._penalties)
            ranked = logits
        if changes is not None and (changes[:, 1:] != 1).any():
            logits = graphs.scale(logits, self._upload(changes[:, 1:]))
        if any(each.allowed is not None for each in sequences):
            logits = graphs.mask(logits, self._upload(self._masks()))
        if any(each.sampling.temperature for each in sequences):
            rows = [each.sampling.settings(_chance(each.request.seed, at)) for each, at in zip(sequences, positions)]
            best = graphs.draw(logits, self._by_rows(rows, Sampling().settings(1)))
        elif logits is not ranked:
            best = graphs.likeliest(logits)
        self._picked = best
        return best

    def _upload(self, array: Array) -> Tensor:
        return Tensor(array, self._device)

    def _by_rows(self, rows: list[tuple[float, ...]], filler: tuple[float, ...]) -> Tensor:
        return self._upload(np.array(rows + [filler] * (self._shape[0] - len(rows)), np.float32))

    def _biases(self) -> Array:
        biases = np.zeros(self._shape, np.float32)
        for row, sequence in zip(biases, self._sequences):
            row[list(sequence.request.logit_bias)] = list(sequence.request.logit_bias.values())
        return biases

    def _tallies(self) -> Array:
        """For each token, twice its count in the answer, and 1 more if the prompt has it."""
        tallies = np.zeros(self._shape, np.uint16)
        for row, sequence in zip(tallies, self._sequences):
            counts = 2 * np.bincount(np.array(sequence.tokens[sequence.given :], np.int64), minlength=len(row))
            counts[sequence.tokens[: sequence.given]] += 1
            row[:] = counts.clip(max=_FULL_TALLY)
        return tallies

    def _changes(self) -> Array:
        rows, vocabulary = self._shape
        changes = np.tile(np.array([[0], [1], [1]], np.float32), (rows, 1, vocabulary))
        for row, each in zip(changes, self._sequences):
            if each.has_changes:
                row[:] = each.config.changes(each.tokens, each.given, each.limit, vocabulary)
        return changes

    def _masks(self) -> Array:
        masks = np.full((self._shape[0], -(-self._shape[1] // 32)), -1, np.int32)
        for row, sequence in zip(masks, self._sequences):
            if (allowed := sequence.allowed) is not None:
                row[:] = np.pad(allowed[: len(row)], (0, max(len(row) - len(allowed), 0)))
        return masks


def rate(logits: Tensor, row: int, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """A token's log-probability, and those of the likeliest ones. It reads the row's logits from the device."""
    size = 4 * int(logits.shape[1])
    values = np.frombuffer(logits.buffer.view(row * size, size).read(), np.float32).astype(np.float64)
    values -= values.max()
    values -= np.log(np.exp(values).sum())
    best = np.argpartition(-values, min(count, len(values) - 1))[:count]
    return float(values[token]), sorted(((int(at), float(values[at])) for at in best), key=lambda x: (-x[1], x[0]))


def _chance(seed: int, position: int) -> float:
    """Above 0, and up to 1. A sequence draws the same in any batch, and when it is computed again."""
    return (int.from_bytes(hashlib.blake2b(f"{seed} {position}".encode(), digest_size=3).digest()) + 1) / (1 << 24)


def _add(logits: Tensor, bias: Tensor) -> Tensor:
    return logits + bias


def _penalise(logits: Tensor, tally: Tensor, added: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the likeliest tokens, and the tally with the tokens that were `added` since."""
    repetition, presence, frequency = penalties.split(1, -1)
    is_added = Tensor.arange(logits.shape[1], device=logits.device) == added
    tally = (tally.int() + is_added.where(2, 0)).minimum(_FULL_TALLY)
    logits = (tally > 0).where((logits < 0).where(logits * repetition, logits / repetition), logits)
    logits = (logits - (tally > 1).where(presence + frequency * (tally >> 1), 0)).contiguous()
    return logits, likeliest(logits), tally.cast(dtypes.uint16)


def _scale(logits: Tensor, factors: Tensor) -> Tensor:
    return logits * (logits < 0).where(factors[:, 0], factors[:, 1])


def _mask(logits: Tensor, allowed: Tensor) -> Tensor:
    bits = (allowed.unsqueeze(-1) >> Tensor.arange(32, device=logits.device).int() & 1).flatten(1)
    return (bits[:, : logits.shape[1]] != 0).where(logits, -np.inf)
