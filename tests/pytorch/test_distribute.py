"""A model's layers over several devices."""

import contextlib
import copy

import pytest
import torch
from support.daemons import serving
from support.torch_models import LanguageModel, assert_close, perceptron, train
from torch import nn

import tgd


@contextlib.contextmanager
def capped(*sizes):
    with contextlib.ExitStack() as stack:
        flags = "--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1", "--client-memory"
        yield stack.enter_context(tgd.connect(*(stack.enter_context(serving(*flags, size))[1] for size in sizes)))


def homes(model):
    return [weight.device.index for name, weight in model.named_parameters() if name.endswith("weight")]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_it_trains_as_on_one_device(is_compiled):
    model, batches = LanguageModel(4), [(torch.randint(32, (2, 8)), torch.randn(2, 8, 32)) for _ in range(3)]
    spread = copy.deepcopy(model)
    assert tgd.torch.distribute(spread, ["tgd:1", 2, torch.device("tgd:4")]) is spread
    assert set(homes(spread)) == {1, 2, 4} and homes(spread) == sorted(homes(spread))
    assert spread.head.weight is spread.embedding.weight
    run = torch.compile(spread, backend="tgd") if is_compiled else spread
    found = train(run, torch.optim.SGD(spread.parameters(), 0.1), batches, "tgd:1")
    assert_close(found, train(model, torch.optim.SGD(model.parameters(), 0.1), batches, "cpu"))
    assert_close(spread.state_dict(), model.state_dict())


@torch.no_grad()
def test_activations_go_from_each_host_straight_to_the_next(cluster, hosts):
    model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))), torch.randn(256, 64)
    expected = model(x)
    tgd.torch.distribute(tgd.torch.distribute(model, hosts[::-1]), hosts)
    assert homes(model) == [0, 0, 2, 2, 4, 4]
    torch.tgd.synchronize()
    before = cluster.stats()["peer_bytes"]
    assert_close(model(x), expected)
    assert cluster.stats()["peer_bytes"] - before == 3 * x.nbytes


def test_a_model_that_no_device_holds_trains_on_unequal_ones():
    model, batches = perceptron(*[512] * 17), [(torch.randn(4, 512), torch.randn(4, 512))] * 3
    spread = copy.deepcopy(model)
    with capped("16MiB", "16MiB", "8MiB", "16MiB"):
        with pytest.raises(tgd.OutOfMemory, match=r"needs 16.* MiB"):
            tgd.torch.distribute(spread, [0])
        tgd.torch.distribute(spread)
        assert [homes(spread).count(index) for index in range(4)] == [5, 5, 2, 4]
        found = train(spread, torch.optim.SGD(spread.parameters(), 0.1), batches, "tgd")
    assert_close(found, train(model, torch.optim.SGD(model.parameters(), 0.1), batches, "cpu"))


@pytest.mark.parametrize(("devices", "words"), [([], "one or more"), ([0, "tgd"], "different"), (["cpu"], "not one")])
def test_bad_devices_are_refused(devices, words):
    with pytest.raises(ValueError, match=words):
        tgd.torch.distribute(perceptron(2, 2), devices)
