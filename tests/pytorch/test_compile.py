"""`torch.compile(backend="tgd")`, for models on the CPU and on the device."""

import copy
import gc

import pytest
import torch
from support.daemons import python
from support.torch_models import LanguageModel, UNet, assert_close, perceptron, train, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def afresh():
    torch._dynamo.reset()


def compiled(function, **settings):
    return torch.compile(function, backend="tgd", **settings)


def growth(cluster, name, work):
    before = cluster.stats()[name]
    work()
    return cluster.stats()[name] - before


def test_it_is_found_with_no_import():
    script = "import torch; print(torch.compile(lambda x: x * 2 + 1, backend='tgd')(torch.ones(2)))"
    with python(script) as process:
        assert process.communicate()[0] == "tensor([3., 3.])\n"


@torch.no_grad()
def test_weights_are_sent_again_only_when_they_change(cluster):
    model, x = perceptron(64, 512, 64), torch.randn(32, 64)
    fast, weight, bias = compiled(model), model[0].weight, model[2].bias
    array = bias.detach().numpy()
    assert_close(fast(x), model(x))
    changes = [
        (lambda: None, 0),
        (lambda: weight[3, 5].add_(1), weight.nbytes),
        (lambda: weight.data.mul_(0.5), weight.nbytes),
        (lambda: setattr(weight, "data", weight.flip(0)), weight.nbytes),
        (lambda: array.put(7, 3), bias.nbytes),
    ]
    for change, size in changes:
        change()
        assert 0 <= growth(cluster, "bytes_sent", lambda: assert_close(fast(x), model(x))) - x.nbytes - size < 2000


@torch.no_grad()
def test_models_that_share_a_graph_keep_their_own_weights_and_free_them(cluster):
    models, x = [perceptron(64, 64, 8) for _ in range(2)], torch.randn(32, 64)
    fast = compiled(lambda model, x: model(x))
    for model in models * 2:
        assert_close(fast(model, x), model(x))
    assert growth(cluster, "bytes_sent", lambda: [fast(model, x) for model in models]) < 2 * x.nbytes + 2000
    del model
    gc.collect()
    assert growth(cluster, "memory_used", lambda: (models.pop(), gc.collect())) <= -64 * 64 * 4


@pytest.mark.parametrize("device", ["cpu", "tgd:1"])
def test_training_gives_what_eager_training_gives(device):
    model, batches = LanguageModel(1), [(torch.randint(32, (2, 8)), torch.randn(2, 8, 32)) for _ in range(3)]
    twin = copy.deepcopy(model).to(device)
    expected = train(model, torch.optim.SGD(model.parameters(), 0.1), batches, "cpu")
    assert_close(train(compiled(twin), torch.optim.SGD(twin.parameters(), 0.1), batches, device), expected)
    assert_close(twin.state_dict(), model.state_dict())


def test_activations_stay_on_the_device_and_buffers_are_updated(cluster):
    model, x = UNet(), torch.randn(2, 3, 8, 8)
    twin = copy.deepcopy(model)
    fast = compiled(twin)
    assert_close((with_gradients(fast, x), twin.state_dict()), (with_gradients(model, x), model.state_dict()))
    assert growth(cluster, "bytes_received", lambda: fast(x)) < model(x).nbytes + 500


@torch.no_grad()
def test_a_model_on_the_device_is_not_copied(cluster):
    model, x = perceptron(64, 512, 64), torch.randn(32, 64)
    expected, fast, x = model(x), compiled(model.to("tgd:2")), x.to("tgd:2")
    assert fast(x).device == x.device
    assert_close(fast(x), expected)
    for name in ("bytes_sent", "bytes_received"):
        assert growth(cluster, name, lambda: fast(x).sum().item()) < x.nbytes
    model[2].weight.zero_()
    assert_close(fast(x), model[2].bias.expand(32, 64))


@pytest.mark.parametrize("device", ["cpu", "tgd"])
def test_sizes_that_vary_stop_compiling(cluster, device):
    model = LanguageModel(1)
    fast = compiled(copy.deepcopy(model).to(device), dynamic=True)

    def check(*shapes):
        for shape in shapes:
            tokens = torch.randint(32, shape)
            with torch.no_grad():
                assert_close(fast(tokens.to(device)), model(tokens))

    check((3, 5), (3, 6), (3, 7))
    assert growth(cluster, "compiles", lambda: check(*((2 + length % 5, length) for length in range(2, 17)))) == 0


@pytest.mark.slow
def test_sizes_that_vary_in_training(cluster):
    model = LanguageModel(1)
    fast = compiled(copy.deepcopy(model))

    def check(*lengths):
        for tokens in (torch.randint(32, (2, length)) for length in lengths):
            assert_close(with_gradients(fast, tokens), with_gradients(model, tokens))

    check(17, 18, 19, 20)
    assert growth(cluster, "compiles", lambda: check(*range(21, 33))) == 0


@pytest.mark.parametrize("device", ["cpu", "tgd"])
def test_graph_breaks(device):
    def function(x):
        y = x.sin() * 2
        if y.sum() > 0:
            y = y[y > 0.5]
        return y.cos().sum() * y.max().item()

    for x in (torch.rand(6), -torch.rand(6)):
        results = []
        for run, leaf in ((compiled(function), x.to(device, copy=True)), (function, x)):
            result = run(leaf.requires_grad_())
            results.append((result, torch.autograd.grad(result, leaf)))
        assert_close(*results)


@pytest.mark.parametrize("device", ["cpu", "tgd"])
def test_outputs_alias_and_inputs_change_as_in_eager_code(device):
    def function(x):
        x[0].mul_(2)
        y = (x + torch.tensor([1.0, 2.0, 3.0], device=x.device)).t()
        return x[1:], y, y[1], x.as_strided((2,), (2,), 1) * 1

    def outcome(run, x):
        part, y, row, _ = results = run(x)
        part.add_(1), row.zero_()
        return x, results, y.stride()

    for plain in (function, lambda x: (*function(x)[:3], 0)):
        assert_close(outcome(compiled(plain), torch.ones(2, 3).to(device)), outcome(plain, torch.ones(2, 3)))


def test_dropout_differs_from_call_to_call_and_fits_its_gradient():
    fast, x = compiled(nn.Dropout()), torch.ones(256, requires_grad=True)
    first, second = fast(x), fast(x)
    assert not torch.equal(first, second) and 90 < first.count_nonzero() < 166
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_what_is_lacking_is_named():
    with pytest.raises(NotImplementedError, match="aten::_linalg_svd"):
        compiled(lambda x: torch.linalg.svdvals(x * 2))(torch.ones(2, 2))
    with pytest.raises(Exception, match="has no mode"):
        compiled(torch.sin, mode="max-autotune")(torch.ones(2))
    with pytest.raises(IndexError, match="out of range"):
        compiled(nn.Embedding(2, 2))(torch.tensor([2]))


@torch.inference_mode()
def test_a_small_change_in_inference_mode_is_seen():
    model, x = nn.Linear(200, 200), torch.ones(200)
    (fast := compiled(model))(x)
    model.weight[3, 5] += 9
    assert_close(fast(x), model(x))


def test_a_fused_optimizers_step_on_one_row_is_seen():
    model, x = nn.Embedding(2000, 30), torch.tensor([3])
    fast, optimizer = compiled(model), torch.optim.Adam(model.parameters(), 0.5, fused=True)
    fast(x).sum().backward()
    optimizer.step()
    assert_close(fast(x), model(x))


def test_a_checkpoint_keeps_its_dropout():
    x = torch.ones(64, requires_grad=True)
    y = compiled(lambda x: checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=False))(x)
    y.sum().backward()
    assert_close(x.grad, 2 * y)
    assert set(y.tolist()) == {0, 2}


def test_views_see_the_strides_that_the_cpu_would_have_chosen():
    def program(x, weight):
        y = nn.functional.conv2d(x.permute(0, 3, 1, 2), weight)
        return y.permute(0, 2, 3, 1).view(-1, 4) * 2, y.as_strided((3, 3), (2, 1)) * 2

    inputs = torch.randn(2, 3, 3, 4), torch.randn(4, 4, 1, 1)
    assert_close(compiled(program)(*inputs), program(*inputs))


def test_frozen_statistics_and_normed_weights_have_gradients():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3)).eval()
    x, reference = torch.randn(2, 3), copy.deepcopy(model)
    assert_close(with_gradients(compiled(model), x), with_gradients(reference, x))
