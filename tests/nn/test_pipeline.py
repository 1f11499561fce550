from collections import defaultdict

import numpy as np
import pytest
import torch
from support.reference import floats, integers

import tgd
from tgd import Tensor, nn
from tgd.client.kernels.choices import WATCHERS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WIDTH = 8
INPUTS, LABELS = floats(3, 11, WIDTH), integers(3, 11, low=0, high=WIDTH)


def make_stages(count, width=WIDTH, depth=1, between=Tensor.tanh):
    return [[part for _ in range(depth) for part in (nn.Linear(width, width), between)] for _ in range(count)]


def torch_losses(stages, frozen=0):
    weights = [torch.tensor(tensor.numpy()) for tensor in nn.state.get_parameters(stages)]
    optimizer, losses = torch.optim.AdamW([weight.requires_grad_() for weight in weights[frozen:]], lr=0.05), []
    for x, labels in zip(torch.tensor(INPUTS), torch.tensor(LABELS).long()):
        for weight, bias in zip(weights[::2], weights[1::2]):
            x = (x @ weight.T + bias).tanh()
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(x, labels)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def make_step(pipeline, loss=Tensor.cross_entropy, **options):
    optimizer = nn.optim.AdamW(nn.state.get_parameters(pipeline), lr=0.05, **options)

    def step(x, target):
        optimizer.zero_grad()
        total = pipeline.backward(x, target, loss)
        optimizer.step()
        return total

    return step, optimizer


def losses_of(step):
    return [step(Tensor(x), Tensor(labels)).item() for x, labels in zip(INPUTS, LABELS)]


@pytest.mark.parametrize(("wrap", "count", "micro_batches"), [(tgd.jit, 3, 4), (lambda step: step, 2, 2)])
def test_uneven_micro_batches_train_as_the_whole_batch_does_in_pytorch(hosts, wrap, count, micro_batches):
    expected = torch_losses(stages := make_stages(count))
    step, optimizer = make_step(nn.Pipeline(stages, hosts[:count], micro_batches))
    np.testing.assert_allclose(losses_of(wrap(step)), expected, atol=1e-5)
    assert [state.device for state in optimizer.m[::2]] == list(hosts[:count])


@pytest.mark.slow
def test_a_frozen_first_stage_stays_as_it_is(hosts):
    expected = torch_losses(stages := make_stages(2), frozen=2)
    for tensor in nn.state.get_parameters(stages[0]):
        tensor.requires_grad_(False)
    step, _ = make_step(nn.Pipeline(stages, hosts[:2], 2))
    np.testing.assert_allclose(losses_of(tgd.jit(step)), expected, atol=1e-5)


@pytest.mark.slow
def test_stages_may_be_replicated_with_their_optimizer_state_sharded(cluster):
    expected = torch_losses(stages := make_stages(2))
    a, _, b, c, d, _ = cluster.devices
    step, optimizer = make_step(nn.Pipeline(stages, [[a, b], [c, d]], 2), shard_state=True)
    np.testing.assert_allclose(losses_of(tgd.jit(step)), expected, atol=1e-5)
    assert all("split along" in repr(state) for state in optimizer.m + optimizer.v)


@pytest.mark.slow
def test_an_embedding_and_batch_statistics_go_micro_batch_by_micro_batch(hosts):
    table, norm = nn.Embedding(WIDTH, WIDTH), nn.BatchNorm(WIDTH)
    theirs = torch.nn.Sequential(torch.nn.Embedding(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH))
    theirs[0].weight.data = torch.tensor(table.weight.numpy())
    for labels in torch.tensor(LABELS).long():
        (torch.nn.functional.cross_entropy(theirs(labels), labels) / 3).backward()
    step, _ = make_step(nn.Pipeline([table, norm], hosts[:2], 3))
    tgd.jit(Tensor.train()(step))(Tensor(LABELS.flatten()), Tensor(LABELS.flatten()))
    np.testing.assert_allclose(table.weight.grad.numpy(), theirs[0].weight.grad, atol=1e-5)
    np.testing.assert_allclose(norm.running_var.numpy(), theirs[1].running_var, atol=1e-5)


def test_each_device_holds_only_its_own_stage(hosts):
    free = [device.memory_free for device in hosts]
    pipeline = nn.Pipeline(make_stages(3, width=100), hosts)
    assert [before - device.memory_free for before, device in zip(free, hosts)] == [4 * 100 * 101] * 3
    assert list(nn.state.get_state_dict(pipeline))[:2] == ["stages.0.0.weight", "stages.0.0.bias"]


def test_calling_it_gives_the_last_stages_output(hosts):
    stages = make_stages(2)
    expected = Tensor(INPUTS[0]).sequential(stages[0] + stages[1]).numpy()
    pipeline = nn.Pipeline(stages, hosts[1:], 3)
    for rows in (len(expected), 2):
        np.testing.assert_allclose(pipeline(Tensor(INPUTS[0, :rows])).numpy(), expected[:rows], atol=1e-6)


def schedule_of(devices, micro_batches, dtype="float32", **options):
    """That of a jitted step with Adam, on micro-batches of a fixed size."""
    width, rows, seen = 32, 256, []
    stages = make_stages(len(devices), width, **options)
    for tensor in nn.state.get_parameters(stages):
        tensor.replace(tensor.cast(dtype))
    step, _ = make_step(nn.Pipeline(stages, devices, micro_batches), Tensor.mse_loss)
    x, target = (Tensor.ones(rows * micro_batches, width, dtype=dtype, device=devices[at]).realize() for at in (0, -1))
    with WATCHERS.set_to((lambda schedule, _: seen.append(schedule),)):
        tgd.jit(Tensor.train()(step))(x, target)
    return seen[-1]


def speed_up(schedule):
    """As if each device ran its kernels in order, at one operation for each tick, once their buffers allowed it."""
    free, written, read, work = defaultdict(int), defaultdict(int), defaultdict(int), 0
    for item in schedule.items:
        reads, writes = ([buffer.base or buffer for buffer in buffers] for buffers in (item.reads, item.writes))
        end = max(*(written[buffer] for buffer in reads + writes), *(read[buffer] for buffer in writes))
        if item.kind == "kernel":
            end = free[writes[0].device] = max(end, free[writes[0].device]) + item.estimates.operations
            work += item.estimates.operations
        written |= dict.fromkeys(writes, end)
        read |= {buffer: max(read[buffer], end) for buffer in reads}
    return work / max(free.values())


def test_the_stages_work_at_the_same_time(hosts):
    assert speed_up(schedule_of(hosts[:2], 1, depth=3)) < 1.3
    assert speed_up(schedule_of(hosts[:2], 12, depth=3)) > 1.7


@pytest.mark.slow
def test_more_micro_batches_keep_no_more_of_a_stages_activations(hosts):
    def activations(micro_batches):
        """How many the first device has room for, apart from those that travel."""
        schedule = schedule_of(hosts, micro_batches, depth=3, between=nn.Dropout(0.1))
        travelling = {
            buffer for item in schedule.items if item.kind == "transfer" for buffer in (*item.reads, *item.writes)
        }
        own = (buffer for buffer in schedule.temporaries if buffer.device is hosts[0] and buffer not in travelling)
        return sum(buffer.size for buffer in own) / (256 * 32 * 4)

    assert activations(2) < activations(8) == activations(16)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replicated_stages_exchange_their_gradients_once_for_all_micro_batches(cluster, dtype):
    def bytes_all_reduced(micro_batches):
        a, _, b, _, c, _ = cluster.devices
        schedule = schedule_of([[a, b], [c]], micro_batches, dtype)
        return sum(item.size for item in schedule.items if item.kind == "collective")

    assert bytes_all_reduced(2) == bytes_all_reduced(4) == 4 * 32 * 33


def test_mistakes_with_a_pipeline(hosts):
    x, labels, shared = Tensor(INPUTS[0]), Tensor(LABELS[0]), nn.Linear(2, 2)
    pipeline = nn.Pipeline(make_stages(2), hosts[:2], 2)
    for error, words, mistake in (
        (TypeError, "a list of devices", lambda: nn.Pipeline([shared], hosts[0])),
        (TypeError, "as a Tensor", lambda: pipeline.backward(x, LABELS[0], Tensor.cross_entropy)),
        (ValueError, "no samples", lambda: pipeline(x[:0])),
        (ValueError, "a device for each stage", lambda: nn.Pipeline(make_stages(2), hosts)),
        (ValueError, "at least one micro-batch", lambda: nn.Pipeline(make_stages(3), hosts, 0)),
        (ValueError, "stages 0 and 1 share", lambda: nn.Pipeline([shared, shared], hosts[:2])),
        (TypeError, "stage 1 is neither", lambda: nn.Pipeline([shared, [3]], hosts[:2])),
        (TypeError, "returned a tuple", lambda: nn.Pipeline([lambda x: (x, x)], hosts[:1])(x)),
        (ValueError, "into 2 micro-batches", lambda: pipeline.backward(x[:1], labels[:1], Tensor.cross_entropy)),
        (ValueError, "differ in their batch", lambda: pipeline.backward(x, labels[:5], Tensor.cross_entropy)),
        (ValueError, "one element", lambda: pipeline.backward(x, x, Tensor.sub)),
        (ValueError, "make an optimizer", lambda: pipeline.backward(x, labels, Tensor.cross_entropy)),
    ):
        with pytest.raises(error, match=words):
            mistake()
