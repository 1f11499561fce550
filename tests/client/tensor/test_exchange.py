"""Tensors in the hands of NumPy and PyTorch, and their arrays in tgd's."""

import ctypes
import inspect
import operator

import numpy as np
import pytest
import torch
from support.reference import assert_same, floats, integers

import tgd
from tgd import Tensor
from tgd.compiler.schedule.structure import flatten
from tgd.runtime.dtypes import BY_NAME

pytestmark = pytest.mark.usefixtures("cluster")

M = floats(3, 4)


class Unversioned:
    """A producer from before DLPack 1, which knows only `stream`."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


@pytest.mark.parametrize("name", BY_NAME)
def test_each_type_passes_through_dlpack_both_ways_in_any_layout(name):
    whole = (torch.tensor(M).abs() * 50).to(getattr(torch, name))
    for source in (whole, whole.T, whole[1:, 1::2], whole[:1].expand(2, 4), whole[1, 2], whole[:0]):
        for tensor in (Tensor(source), Tensor(Unversioned(source))):
            assert (tensor.dtype, tensor.shape, tensor.tolist()) == (name, source.shape, source.tolist())
        for back in (torch.from_dlpack(tensor), torch.from_dlpack(tensor.__dlpack__())):
            assert (back.dtype, back.shape, back.tolist()) == (source.dtype, source.shape, source.tolist())


def test_an_array_that_runs_backwards_is_imported():
    assert_same(Tensor(Unversioned(M[::-1, ::-2])), M[::-1, ::-2], atol=0)


def test_a_sign_that_pytorch_has_yet_to_apply_is_kept():
    numbers = torch.tensor([1 + 2j, 3 + 4j], requires_grad=True).conj()
    assert Tensor(numbers.imag).tolist() == [-2, -4]
    assert Tensor(numbers.real).tolist() == [1, 3]
    assert Tensor(torch._neg_view(torch.ones(2, dtype=torch.bfloat16))).tolist() == [-1, -1]


def test_memory_on_another_device_is_asked_for_as_a_copy_on_the_host():
    class OnACard:
        def __dlpack__(self, *, dl_device=None, **options):
            assert dl_device == (1, 0)
            return M.__dlpack__(**options)

        def __dlpack_device__(self):
            return 2, 0

    assert_same(Tensor(OnACard()), M, atol=0)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (torch.tensor([1j]).conj(), "complex64"),
        (torch.ones(2).to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (torch.ones(2).to_sparse(), "layout"),
    ],
    ids=["complex", "float8", "sparse"],
)
def test_what_cannot_be_imported_is_named(source, words):
    with pytest.raises((TypeError, BufferError), match=words):
        Tensor(source)


def test_an_export_is_a_copy_and_says_so(hosts):
    tensor = Tensor(M).shard(hosts, axis=1)
    torch.from_dlpack(tensor).zero_()
    assert_same(np.from_dlpack(tensor, device="cpu", copy=True), M, atol=0)
    capsule = tensor.__dlpack__(stream=None, max_version=(1, 0), dl_device=tensor.__dlpack_device__(), copy=True)
    find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = find(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert ctypes.c_uint64.from_address(address + 24).value == 2  # copied, and not read-only
    for options in ({"copy": False}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**options)
    with pytest.raises((ValueError, RuntimeError), match="stream"):
        tensor.__dlpack__(stream=1)


FUNCTIONS = """sum prod mean std var max min amax amin any all ptp argmax argmin cumsum cumprod median nanmean average
sort argsort flip squeeze count_nonzero"""
WITH_NO_AXIS = "nonzero argwhere flatnonzero size shape ndim transpose diagonal trace ravel round exp abs isnan unique"


def test_numpys_functions_give_what_they_give_for_the_array():
    array = np.float32([[[0, 1.5, -2], [4, 0, 0.25]]])
    calls = [(name, options) for name in FUNCTIONS.split() for options in ({}, {"axis": 0})]
    calls += [(name, {}) for name in WITH_NO_AXIS.split()]
    calls += [
        ("var", {"axis": (0, 2), "ddof": 1, "keepdims": True}),
        ("mean", {"dtype": np.float64}),
        ("moveaxis", {"source": 0, "destination": 2}),
        ("rollaxis", {"axis": 2}),
        ("repeat", {"repeats": 2, "axis": 1}),
        ("clip", {"a_min": 0, "a_max": 1}),
    ]
    tensor = Tensor(array)
    for name, options in calls:
        function = getattr(np, name)
        assert_same(function(tensor, **options), function(array, **options), label=f"{name} {options}")
    assert np.sum(tensor, where=Tensor(array > 0)) == 5.75
    assert np.add.reduce(tensor, None) == 3.75


def test_numpy_cannot_write_to_a_tensor():
    tensor = Tensor(M)
    for write in (
        lambda: np.exp(M, out=tensor),
        lambda: np.add.at(tensor, 0, 1),
        lambda: np.sum(M[None], 0, out=tensor),
        lambda: np.sum(M[None], 0, None, tensor),
        lambda: np.copyto(tensor, M),
    ):
        with pytest.raises(TypeError):
            write()


def test_an_array_or_a_numpy_number_before_an_operator_gives_a_tensor():
    names = "add sub mul truediv floordiv mod matmul and_ or_ xor lshift rshift lt le gt ge eq ne"
    a, b = integers(2, 2, low=1, high=4), integers(2, 2, low=1, high=4)
    operators = [getattr(operator, name) for name in names.split()]
    got = Tensor.stack(*(apply(a, Tensor(b)).float() for apply in operators))
    assert_same(got, np.float32([apply(a, b) for apply in operators]))
    assert (a ** Tensor(b)).device == got.device
    scaled = tgd.jit(lambda x: (np.float64(2) < x) * (np.float64(2) * x))(Tensor([1.0, 3.0]))
    assert_same(scaled, np.float32([0, 6]))


def test_an_axis_and_keepdim_can_be_spelled_as_in_any_library():
    x = Tensor(M)
    needs = {"gather": {"index": Tensor([[0]])}, "narrow": {"start": 0, "length": 2}, "topk": {"k": 2}}
    needs |= {"chunk": {"chunks": 2}, "roll": {"shifts": 1}, "unfold": {"size": 2, "step": 1}}
    needs |= {"split": {"sizes": 2}, "unflatten": {"sizes": (2, 2)}, "repeat_interleave": {"repeats": 2}}
    needs |= {"scatter": {"index": Tensor([[0]]), "src": 1}}

    def form(result):
        first = result[0] if isinstance(result, tuple) else result
        return flatten([first.uop]).entries if isinstance(first, Tensor) else first

    tried = 0
    for name, method in inspect.getmembers(Tensor, inspect.isfunction):
        parameters = inspect.signature(method).parameters
        if name[0] != "_" and {"axis", "dim", "dims"} & parameters.keys():
            if name in ("batchnorm", "permute", "scatter_reduce", "shard", "shard_"):
                continue
            words = ("axis", "dim", "dims")
            results = [form(method(x, **needs.get(name, {}), **{word: 1})) for word in words]
            assert len(set(results)) == 1, name
            if "keepdim" in parameters:
                assert form(method(x, dim=1, keepdims=True)) == form(method(x, axis=1, keepdim=True)), name
            tried += 1
    assert tried > 40
    assert_same(x.mean(dim=1, keepdims=True), M.mean(axis=1, keepdims=True))
    assert_same(Tensor.cat([x, x], axis=1), np.concatenate([M, M], axis=1))
    assert x.permute(dims=(1, 0)).shape == x.permute(axes=(1, 0)).shape == (4, 3)
    with pytest.raises(TypeError, match="both dim= and axis="):
        x.sum(axis=0, dim=1)
