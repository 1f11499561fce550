"""Whole numbers that change from call to call, as the step does in `average += (x - average) / step`.

An int is a constant of its kernel, which is fastest. Once a kind of call has had a few, any other is passed as floats
are, and needs no new kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tgd.torch.operators import TAKING_SLOTS
from tgd.torch.operators.table import Operator
from tgd.torch.operators.variants import functional_form

_CONSTANTS = 3  # for each kind of call
_LIMIT = 1 << 31


class Counter(int):
    """An int that is no part of a call's kind."""


@functools.cache
def _operands(op: Operator) -> list[int]:
    """The positions of the arguments that are computed with, unlike an axis or a size."""
    if functional_form(op) not in TAKING_SLOTS:
        return []
    types = enumerate(str(each.type) for each in op._schema.arguments if not each.kwarg_only)
    return [at for at, name in types if name in ("Tensor", "number", "Optional[number]")]


def with_counters(
    op: Operator, args: Sequence[Any], kind: Sequence[Any], known: dict[object, Any]
) -> Sequence[Any] | None:
    """The arguments of a new kind of call with its ints as counters, if that is due. `known` keeps the tally."""
    places = [at for at in _operands(op) if at < len(args) and type(args[at]) is int]
    # What a number does to a type that cannot hold it differs from operator to operator.
    types = [each.dtype if isinstance(each, torch.Tensor) else each for each in (*args, *kind)]
    is_narrow = any(isinstance(each, torch.dtype) and each.itemsize < 4 - 2 * each.is_floating_point for each in types)
    if not places or is_narrow or not all(0 < abs(args[at]) < _LIMIT for at in places):
        return None
    family = Counter, op, *(part for part in kind if type(part) is not int)
    known[family] = count = known.get(family, 0) + 1
    return [Counter(arg) if at in places else arg for at, arg in enumerate(args)] if count > _CONSTANTS else None
