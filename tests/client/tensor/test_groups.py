"""Tensor is a core and independent groups of methods, and can be subclassed."""

import abc
import inspect
from collections import Counter

import numpy as np
import pytest

import tgd
from tgd import Tensor


def public_members(kind):
    members = (member for name, member in inspect.getmembers(kind) if not name.startswith("_"))
    return [member for member in members if inspect.isroutine(member) or isinstance(member, property)]


def test_the_order_of_the_groups_means_nothing():
    assert {group.__bases__ for group in Tensor.__bases__} == {(object,)}
    names = Counter(name for group in Tensor.__bases__ for name in vars(group).keys() - vars(abc.ABC).keys())
    assert [name for name, count in names.items() if count > 1 and name != "__annotations__"] == []


def test_each_public_name_has_a_docstring():
    modules = (tgd.nn, tgd.nn.optim, tgd.nn.state, tgd.onnx, tgd.onnx.backend)
    things = [Tensor, *(getattr(module, name) for module in modules for name in module.__all__)]
    members = [member for kind in things if inspect.isclass(kind) for member in public_members(kind)]
    assert len(members) > 200 and [thing for thing in things + members if not thing.__doc__] == []


def test_a_method_that_takes_synonyms_shows_its_own_signature():
    assert list(inspect.signature(Tensor.sum).parameters) == ["self", "axis", "keepdim", "dtype"]


def test_a_subclass_keeps_its_type_and_mixes_with_plain_tensors(cluster):
    class Named(Tensor):
        def __init__(self, name, data):
            super().__init__(data)
            self.name = name

    x, w = Named("x", [[1.0, 2.0]]), Tensor([[3.0], [4.0]], requires_grad=True)
    y = (x + np.float32([1, 1]))[[0]] @ w
    y.sum().backward()
    assert type(y) is Named and y.tolist() == [[18]] and w.grad.tolist() == [[2], [3]]


def test_a_subclass_may_be_abstract(cluster):
    class Measured(Tensor, abc.ABC):
        @abc.abstractmethod
        def unit(self): ...

    class Metres(Measured):
        def unit(self):
            return "m"

    with pytest.raises(TypeError, match="abstract"):
        Measured([1.0])
    assert (Metres([1.0]) * 2).unit() == "m" and isinstance(Metres([1.0]), Measured)
