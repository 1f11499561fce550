"""`copy` and `pickle` of tensors, models, optimizers and jitted functions."""

import copy
import pickle

import pytest
from support.models import save_tiny_model
from support.reference import assert_same, floats

import tgd
from tgd import Tensor, nn

M = floats(4, 3)
both_ways = pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])


@tgd.jit
def doubled(x):
    return x * 2


class Trainer:
    def __init__(self, device):
        self.device, self.w, self.at = device, Tensor([1.0], device), tgd.Variable("at", 0, 3).bind(1) * 2
        self.tied, self.optimizer, self.fast = self.w, nn.optim.SGD([self.w], 0.25, 0.5), tgd.jit(self.step)
        self.double = doubled

    def step(self):
        self.optimizer.zero_grad()
        self.double(self.tied).sum().backward()
        self.optimizer.step()


@both_ways
def test_a_tensor_keeps_its_value_type_place_and_gradient(hosts, twin_of):
    w = Tensor(M, hosts[1], requires_grad=True)
    w.grad = Tensor(M * 2, hosts[1])
    for tensor in (w, Tensor(M, dtype="bfloat16"), Tensor(M).shard(hosts, 0, [1, 0, 3]), Tensor(M).shard(hosts)):
        twin = twin_of(tensor)
        assert (repr(twin), twin.requires_grad) == (repr(tensor), tensor.requires_grad)
        assert_same(twin, tensor, 0, 0)
    twin = twin_of(w)
    assert twin.grad is not w.grad
    assert_same(twin.grad, M * 2)


class Tagged(Tensor):
    __slots__ = ("__dict__", "tag")


@both_ways
def test_a_subclass_keeps_its_attributes(cluster, twin_of):
    tensor = Tagged([1.0])
    tensor.tag, tensor.notes = "in a slot", ["in its dict"]
    twin = twin_of(tensor)
    assert (type(twin), twin.tag, twin.notes, twin.tolist()) == (Tagged, "in a slot", ["in its dict"], [1])


@both_ways
def test_a_trainer_goes_on_by_itself(hosts, twin_of):
    trainer = Trainer(hosts[1])
    trainer.fast()
    twin = twin_of(trainer)
    twin.fast()
    assert (trainer.w.item(), twin.w.item()) == (0.5, -0.25)
    assert twin.device is hosts[1] and twin.at is trainer.at and twin.double is doubled


@both_ways
def test_a_loaded_model(cluster, tmp_path, twin_of):
    save_tiny_model(tmp_path, num_hidden_layers=1, intermediate_size=32)
    model = tgd.models.load(tmp_path, cluster.devices[:1], quantize="q4_0")
    assert_same(twin_of(model).head.unpack(), model.head.unpack(), 0, 0)


def test_a_pickle_opens_on_another_cluster():
    with tgd.local(devices=3) as first:
        data = pickle.dumps([Tensor(M, first.devices[1]), Tensor(M).shard(first.devices, 0)])
    with tgd.local(devices=2) as second:
        single, sharded = pickle.loads(data)
        assert (single.device, sharded.device) == (second.devices[1], second.devices)
        assert_same(sharded, M, 0, 0)


def test_what_cannot_be_copied_says_what_to_do(cluster):
    for attempt in (copy.copy, pickle.dumps):
        with pytest.raises(TypeError, match=r"read\(\)"):
            attempt(cluster.devices[0].alloc(4))
    with pytest.raises(TypeError, match="connect"):
        pickle.dumps(cluster)
    assert copy.deepcopy(cluster) is cluster
