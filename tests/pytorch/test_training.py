"""Training loops, as they are written for any device."""

import copy
import gc
from itertools import pairwise

import pytest
import torch
from support.torch_models import LanguageModel, UNet, assert_close, assert_same, perceptron, train, with_gradients
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_OPTIMIZERS = {
    "SGD": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "AdamW": lambda weights: optim.AdamW(weights, 0.1, amsgrad=True),
    "fused AdamW": lambda weights: optim.AdamW(weights, 0.1, fused=True),
    "Adam, tensor by tensor": lambda weights: optim.Adam(weights, 0.1, foreach=False),
}
_OTHERS = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize("name", [*_OPTIMIZERS, *(pytest.param(name, marks=pytest.mark.slow) for name in _OTHERS)])
def test_stock_optimizers(name):
    def program(model, batches):
        optimizer = (_OPTIMIZERS.get(name) or getattr(optim, name))(model.parameters())
        return train(model, optimizer, batches, batches[0][0].device), list(model.parameters())

    assert_same(program, perceptron(4, 2), [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(4)])


def _with_optimizer(model, data, reads):
    optimizer = optim.AdamW(model.parameters(), 0.01)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    for batch in data.split(4):
        loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item() if reads else None


def _by_hand(model, data, reads):
    for step, batch in enumerate(data.split(4)):
        functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 / (step + 1) * weight.grad
                weight.grad = None
        yield


@pytest.mark.parametrize(("loop", "reads"), [(_with_optimizer, True), (_with_optimizer, False), (_by_hand, False)])
def test_a_loop_settles_into_one_graph_with_flat_memory(cluster, loop, reads):
    model, data = LanguageModel(1), torch.randint(32, (40, 9))
    reference = copy.deepcopy(model)
    expected = list(loop(reference, data, reads))
    gc.collect()
    losses, stats = zip(*((loss, cluster.stats()) for loss in loop(model.to("tgd"), data.to("tgd"), reads)))
    steps = [{name: after[name] - before[name] for name in after} for before, after in pairwise(stats[4:])]
    for step in steps:
        assert (step["compiles"], step["memory_used"], step["messages_sent"]) == (0, 0, 1 + reads)
        assert step["kernels"] == steps[0]["kernels"] > 0
        assert step["bytes_sent"] < 1.2 * steps[0]["bytes_sent"] < 20_000  # and so no graph is stored anew
    assert_close((losses, model(data[:2].to("tgd"))), (tuple(expected), reference(data[:2])), 1e-4)


def test_a_loop_that_only_counts_settles_too(cluster):
    model, data, total = perceptron(4, 4, 4), torch.randn(300, 2, 4), torch.zeros((), device="tgd")
    expected = model(data).sum()
    model.to("tgd")
    with torch.no_grad():
        stats = []
        for half in data.chunk(2):
            for batch in half:
                total += model(batch.to("tgd")).sum()
            stats.append(cluster.stats())
    before, after = stats
    assert after["compiles"] == before["compiles"] and after["kernels"] > before["kernels"]
    assert_close(total, expected, 1e-4)


def test_an_optimizers_state_is_restored():
    model, batches = perceptron(4, 2).to("tgd"), [(torch.randn(8, 4), torch.randn(8, 2))] * 2
    train(model, optimizer := optim.Adam(model.parameters(), 0.1), batches, "tgd")
    twin = copy.deepcopy(model).cpu()
    (resumed := optim.Adam(twin.parameters())).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(train(model, optimizer, batches, "tgd"), train(twin, resumed, batches, "cpu"))


def test_a_checkpoint_draws_the_same_dropout_again():
    x = torch.ones(64, device="tgd", requires_grad=True)
    y = checkpoint(lambda x: functional.dropout(x) * x, x, use_reentrant=False)
    y.sum().backward()
    assert_close(x.grad, 2 * y)


def test_a_scaler_skips_a_step_that_overflows():
    def program(model, x):
        optimizer, scaler = optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(x.device.type, growth_interval=2)
        for factor in (1, 1e38, 1, 1):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return list(model.parameters()), scaler.get_scale()

    assert_same(program, perceptron(2, 2), torch.randn(3, 2))


def test_a_u_net_learns_its_statistics_too():
    assert_same(lambda model, x: (with_gradients(model, x), model.state_dict()), UNet(), torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize("layer", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_recurrent_layers(layer):
    assert_same(with_gradients, layer(3, 4, batch_first=True), torch.randn(2, 3, 3))


def test_the_stock_transformer_takes_its_path_for_inference():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    padding = torch.tensor([[False] * 4, [False, False, True, True]])
    with torch.no_grad():
        assert_same(
            lambda model, x, mask: model(x, src_key_padding_mask=mask)[:, :2], model, torch.randn(2, 4, 8), padding
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_count_of_steps_needs_no_new_kernels(cluster, dtype):
    def step(x, count):
        filled = torch.full((4,), count, device=x.device)
        return torch.stack([x * count, x / count, x // -count, x % count, x == count, x.clamp(max=count), filled]).cpu()

    x, compiles = torch.tensor([-7, 0, 6, 100], dtype=dtype), []
    for count in range(3, 10):
        assert_close(step(x.to("tgd"), count), step(x, count))
        compiles.append(cluster.stats()["compiles"])
    assert compiles[-1] == compiles[3]
