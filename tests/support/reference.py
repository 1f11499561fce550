"""Compares tensor functions, and their gradients, with PyTorch's.

A table of cases is computed in one schedule, since a driver builds many kernels in one program much faster.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.draws import generator

from tgd import Tensor


def floats(*shape, low=-2.0, high=2.0, dtype=np.float32):
    return generator.uniform(low, high, shape).astype(dtype)


def integers(*shape, low=-9, high=10, dtype=np.int32):
    return generator.integers(low, high, shape).astype(dtype)


def in_8_bits(x):
    """Rounded to 255 levels, in blocks of 32 along the last axis."""
    blocks = x.astype(np.float64).reshape(*x.shape[:-1], -1, 32)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks / np.where(steps, steps, 1)) * steps).reshape(x.shape).astype(x.dtype)


@dataclass
class Case:
    inputs: list
    ours: object
    theirs: object = None  # if it is spelled otherwise
    has_gradient: bool = True
    rtol: float | None = None
    atol: float | None = None
    int32: tuple = ()  # the results that are int64 in PyTorch, and by design int32 here: positions, and Python's ints


def to_numpy(value):
    if isinstance(value, Tensor):
        value = value.numpy()
    elif isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
    value = np.asarray(value)
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value


def _type_of(value):
    dtype = value.dtype if isinstance(value, Tensor | torch.Tensor) else np.asarray(value).dtype
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype.name


def assert_same(ours, theirs, rtol=None, atol=None, label=""):
    """The same shape, type and values. A tolerance that is not given is 1e-5, or 0 if the other one is 0."""
    default = 0 if 0 in (rtol, atol) else 1e-5
    assert _type_of(ours) == _type_of(theirs), label
    ours, theirs = to_numpy(ours), to_numpy(theirs)
    assert ours.shape == theirs.shape, label
    if theirs.dtype.kind == "f":
        tolerances = (default if tolerance is None else tolerance for tolerance in (rtol, atol))
        np.testing.assert_allclose(ours, theirs, *tolerances, err_msg=label)
    else:
        np.testing.assert_array_equal(ours, theirs, err_msg=label)


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _pairs(case):
    wants = [case.has_gradient and array.dtype.kind == "f" for array in case.inputs]
    ours = [Tensor(array, requires_grad=want) for array, want in zip(case.inputs, wants)]
    theirs = [torch.tensor(array, requires_grad=want) for array, want in zip(case.inputs, wants)]
    got, expected = _as_list(case.ours(*ours)), _as_list((case.theirs or case.ours)(*theirs))
    assert len(got) == len(expected)
    for number in case.int32:
        assert expected[number].dtype == torch.int64
        expected[number] = expected[number].int()
    if any(wants):
        seed = floats(*expected[0].shape, low=0.5, dtype=to_numpy(expected[0]).dtype)
        targets = [[x for x, want in zip(tensors, wants) if want] for tensors in (ours, theirs)]
        got += got[0].gradient(*targets[0], gradient=Tensor(seed), materialize_grads=True)
        expected += torch.autograd.grad(expected[0], targets[1], torch.tensor(seed), materialize_grads=True)
    return [(tensor.detach(), reference) for tensor, reference in zip(got, expected)]


def agrees_with_torch(cases):
    """A test for each of a dict of cases."""
    results = {}

    def compute():
        for name, case in cases.items():
            try:
                results[name] = _pairs(case)
            except Exception as error:
                results[name] = error
        Tensor.realize(*(ours for pairs in results.values() if isinstance(pairs, list) for ours, _ in pairs))

    @pytest.mark.parametrize("name", cases)
    def test(cluster, name):
        if not results:
            compute()
        if isinstance(results[name], Exception):
            raise results[name]
        for number, (ours, theirs) in enumerate(results[name]):
            assert_same(ours, theirs, cases[name].rtol, cases[name].atol, f"result {number}")

    return test
