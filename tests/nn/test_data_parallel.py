import msgspec
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from support.examples import load_example
from support.reference import floats, integers

import tgd
from tgd import Tensor, nn
from tgd.client.kernels.choices import WATCHERS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IMAGES, LABELS = floats(10, 7, 2, 4, 4), integers(10, 7, low=0, high=3)


class Run:
    """Dropout and batch statistics both span the whole batch, however that is split."""

    def __init__(self, devices, shard_state=False, wrap=tgd.jit, seed=0):
        Tensor.manual_seed(seed)
        self.devices = devices
        self.model = [nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm(4), Tensor.relu, lambda x: x.flatten(1)]
        self.model += [nn.Dropout(0.2), nn.Linear(16, 3)]
        for tensor in nn.state.get_parameters(self.model) if devices else ():
            tensor.shard_(devices)
        self.optimizer = nn.optim.AdamW(nn.state.get_parameters(self.model), lr=0.02, shard_state=shard_state)
        self.step = wrap(self.plain_step)

    @Tensor.train()
    def plain_step(self, x, y):
        self.optimizer.zero_grad()
        loss = x.sequential(self.model).cross_entropy(y).backward()
        nn.clip_grad_norm_(self.optimizer.params, 1.0)
        self.optimizer.step()
        return loss

    def losses(self, start, stop):
        batches = (map(Tensor, batch) for batch in zip(IMAGES[start:stop], LABELS[start:stop]))
        return [
            self.step(*(t.shard(self.devices, 0) if self.devices else t for t in batch)).item() for batch in batches
        ]


@pytest.fixture(scope="module")
def curve(cluster):
    return Run(None).losses(0, 10)


@pytest.mark.parametrize(("count", "options"), [(2, {}), (3, {"shard_state": True}), (2, {"wrap": lambda step: step})])
def test_it_follows_the_one_device_curve(hosts, curve, count, options):
    run = Run(hosts[:count], **options)
    np.testing.assert_allclose(run.losses(0, 10), curve, rtol=0, atol=1e-3)
    assert len({run.model[0].weight.to(device).numpy().tobytes() for device in run.devices}) == 1


def test_the_optimizers_state_follows_parameters_that_move(hosts, curve):
    run, losses = Run(None, wrap=lambda step: step), []
    for devices in (None, hosts[:2], hosts):
        run.devices = devices
        for tensor in nn.state.get_parameters(run.model) if devices else ():
            tensor.shard_(devices)
        losses += run.losses(len(losses), len(losses) + 1)
    assert run.optimizer.m[0].device == hosts
    np.testing.assert_allclose(losses, curve[:3], rtol=0, atol=1e-4)


def test_a_checkpoint_resumes_on_other_devices(hosts, curve, tmp_path):
    first = Run(hosts, shard_state=True)
    first.losses(0, 4)
    nn.save_checkpoint(tmp_path / "run", first.model, first.optimizer, step=4)
    for devices in (hosts[:2], None):
        resumed = Run(devices, seed=99)
        start = nn.load_checkpoint(tmp_path / "run", resumed.model, resumed.optimizer)
        np.testing.assert_allclose(resumed.losses(start, 10), curve[4:], rtol=0, atol=1e-4)


def test_a_checkpoint_of_version_1_opens(cluster, tmp_path):
    """Written as the manual describes it, so that the format cannot change unnoticed."""
    arrays = {"model.w": np.float32([1, 2]), "optimizer.m.0": np.float32([3, 4]), "optimizer.v.0": np.float32([5, 6])}
    arrays |= {"optimizer.lr": np.array(0.5, np.float32), "optimizer.steps": np.array(7, np.int32)}
    metadata = {"tgd_checkpoint": "1", "seed": "11", "draws": "1", "step": "9"}
    safetensors.numpy.save_file(arrays, tmp_path / "run", metadata)
    Tensor.manual_seed(11)
    second_draw = [Tensor.rand(2).tolist() for _ in range(2)][1]
    model = {"w": Tensor.zeros(2)}
    optimizer = nn.optim.Adam(model.values())
    assert nn.load_checkpoint(tmp_path / "run", model, optimizer) == 9
    restored = model["w"], optimizer.m[0], optimizer.v[0], optimizer.lr, optimizer.steps, Tensor.rand(2)
    assert [tensor.tolist() for tensor in restored] == [[1, 2], [3, 4], [5, 6], 0.5, 7, second_draw]


def test_what_is_no_checkpoint_of_this_version_is_refused(cluster, tmp_path):
    for metadata, words in ((None, "not a checkpoint"), ({"tgd_checkpoint": "2"}, "version 2")):
        tgd.save({"model.0": Tensor([1.0])}, tmp_path / "file", metadata)
        with pytest.raises(tgd.FormatError, match=words):
            nn.load_checkpoint(tmp_path / "file", [Tensor([0.0])])


def test_sharded_state_is_held_once(cluster, hosts):
    def held(shard_state):
        weight = Tensor.ones(30, 30).shard(hosts).realize()
        before = cluster.stats()["memory_used"]
        optimizer = nn.optim.SGD([weight], momentum=0.9, shard_state=shard_state)
        for _ in range(2):
            (weight * weight).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (cluster.stats()["memory_used"] - before) // weight.nbytes()

    assert (held(False), held(True)) == (3, 1)


def test_each_device_holds_its_share_of_adams_state_and_of_the_master_copies(hosts):
    free = [device.memory_free for device in hosts]
    weight = Tensor.ones(91, 100, dtype="bfloat16").shard(hosts)
    optimizer = nn.optim.Adam([weight], shard_state=True)

    @tgd.jit
    def step():
        (Tensor.ones(3, 91, dtype="bfloat16").shard(hosts, 0) @ weight).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step()
    held = [before - device.memory_free - weight.nbytes() for before, device in zip(free, hosts)]
    assert held == pytest.approx([3 * 4 * 91 * columns for columns in (34, 33, 33)], abs=64)


def sums_of_rows(devices, shapes, dtype="float32"):
    """A jitted step whose gradients are small whole numbers, with its weights and the values that two steps give."""
    rows = [integers(len(devices), *shape, low=-3, high=4) for shape in shapes]
    batches = [Tensor(array).cast(dtype).shard(devices, 0).realize() for array in rows]
    weights = [Tensor.zeros(shape, dtype=dtype).shard(devices) for shape in shapes]
    optimizer = nn.optim.SGD(weights, lr=1, momentum=0.5, shard_state=True)

    @tgd.jit
    def step():
        optimizer.zero_grad()
        sum((batch * weight).sum() for batch, weight in zip(batches, weights)).backward()
        optimizer.step()

    return step, weights, [-2.5 * array.sum(0) for array in rows]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sharded_state_takes_one_reduce_scatter_and_the_fewest_bytes(cluster, hosts, dtype):
    step, weights, expected = sums_of_rows(hosts, [(6, 7), (5, 9), (3,)], dtype)
    seen = []
    with WATCHERS.set_to((lambda schedule, _: seen.append(schedule),)):
        step()
    before = cluster.stats()["peer_bytes"]
    step()
    assert [weight.float().tolist() for weight in weights] == [array.tolist() for array in expected]
    assert cluster.stats()["peer_bytes"] - before == 2 * sum(4 * weight.numel() + weight.nbytes() for weight in weights)
    assert [item.name for item in seen[-1].items if item.kind == "collective"].count("reduce_scatter") == 1


@pytest.mark.parametrize("is_old", [False, True])
def test_sharded_state_in_unequal_parts_on_unequal_hosts(cluster, monkeypatch, is_old):
    devices = cluster.devices[:3]
    monkeypatch.setattr(devices[2], "info", msgspec.structs.replace(devices[2].info, takes_collectives=not is_old))
    step, weights, expected = sums_of_rows(devices, [(2, 6), (3,), (2, 2), (), (70_000 + 3 * is_old,)])
    step(), step()
    for weight, array in zip(weights, expected):
        assert all(np.array_equal(weight.to(device).numpy(), array) for device in devices)


def test_gradients_leave_in_buckets_while_the_backward_pass_goes_on(hosts):
    layers = [nn.Linear(512, 512) for _ in range(12)]
    weights = [tensor.shard_(hosts[:2]).requires_grad_().realize() for tensor in nn.state.get_parameters(layers)]
    Tensor.empty(8, 512).shard(hosts[:2], 0).realize().sequential(layers).square().sum().backward()
    items = Tensor.schedule(*(weight.grad for weight in weights))
    sends = [at for at, item in enumerate(items) if item.kind == "collective"]
    products = [at for at, item in enumerate(items) if item.name.startswith("reduce") and "512_512" in item.name]
    assert 1 < len(sends) < len(layers)
    assert sum(at > sends[0] for at in products) >= 2 * 12


@pytest.mark.slow
def test_fine_tuning_gpt2_starts_as_in_pytorch(cluster):
    example = load_example("finetune_gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32).eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    optimizer, expected = torch.optim.AdamW(model.parameters(), example.RATE), []
    for tokens in torch.tensor(example.batches(3)).long():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.transpose(1, 2), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    del model, optimizer, loss
    with tgd.local(hosts=2, devices=2) as own:  # which gives its gigabytes back at once
        np.testing.assert_allclose(list(example.train(own.devices, 3)), expected, rtol=0, atol=1e-3)
