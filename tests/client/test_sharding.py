import random

import numpy as np
import pytest
import safetensors.numpy
from support.reference import assert_same, floats, integers

import tgd
from tgd import Tensor, Variable
from tgd.compiler.schedule import compile
from tgd.compiler.shard.ranks import Ranks

SIDE = 6
ORDER = np.array([5, 0, 0, 2, 3, 1], np.int32)


def assigned(a, key, value):
    a = a * 2
    a[key] = value
    return a


# Each takes two (6, 6) tensors to a third.
OPERATIONS = [
    lambda a, b: a * b - 1,
    lambda a, b: (a > b).where(a.tanh(), b[2]),
    lambda a, b: a @ b / 4,
    lambda a, b: a.T,
    lambda a, b: a.flip(0) + b.roll(2, 1),
    lambda a, b: a.reshape(3, 2, 2, 3).permute(2, 0, 3, 1).reshape(SIDE, SIDE),
    lambda a, b: a.flatten()[3:33].reshape(5, SIDE).pad((0, 0, 1, 0), value=1),
    lambda a, b: a[1::2, :4].repeat(2, 1).cat(b[:, 4:], dim=1),
    lambda a, b: a.pad((-1, 1, 2, -2)) + b[:, :4].pad((1, 1), "reflect"),
    lambda a, b: a - b.max(0) + b.mean(1, keepdim=True) + a.min(),
    lambda a, b: a.softmax(0) + b.layernorm(),
    lambda a, b: a.cumsum(0) / 3,
    lambda a, b: a.gather(0, b.argsort(0)) + a.argmax(1),
    lambda a, b: a[ORDER] + b[:, ORDER],
    lambda a, b: a.scatter(1, b.argmin(1, keepdim=True).expand(SIDE, 2), b[:, :2], "add"),
    lambda a, b: assigned(a, np.s_[1:5, ::2], b[:4, :3]),
    lambda a, b: assigned(a, np.s_[[4, 1]], b[2:4]),
    lambda a, b: a.reshape(SIDE, 1, 2, 3).conv2d(b[:3, :3].reshape(1, 1, 3, 3), padding=1).reshape(SIDE, SIDE),
    lambda a, b: a[None, None].avg_pool2d(3, 1, padding=1)[0, 0].triu(),
    lambda a, b: a * Tensor.rand(SIDE, SIDE, device=a.device),
]


def random_layout(pick, devices):
    axis = pick.choice([None, 0, 1])
    edges = [0, *sorted(pick.choices(range(SIDE + 1), k=len(devices) - 1)), SIDE]
    return devices, axis, None if axis is None or pick.random() < 0.5 else np.diff(edges).tolist()


def check_random_program(cluster, seed, is_even=False):
    def run(is_sharded, wrap):
        pick = random.Random(seed)
        devices = pick.sample(cluster.devices, 1 + seed % 5)
        layouts = [random_layout(pick, devices) for _ in range(3)]
        if is_even:  # on a device of each host, which the compiler can take as one
            layouts = [(cluster.devices[::2][: 2 + seed % 2], axis, None) for _, axis, _ in layouts]
        steps = [(OPERATIONS[(seed + 7 * n) % len(OPERATIONS)], pick.randrange(2 + n)) for n in range(3)]

        def program(*inputs):
            values = list(inputs)
            for number, (operation, other) in enumerate(steps):
                values.append(operation(values[-1], values[other]))
                if is_sharded and number == seed % 4:
                    values[-1] = values[-1].shard(*layouts[2])
            gradients = values[-1].sin().sum().gradient(*inputs, materialize_grads=True)
            return [tensor.detach() for tensor in (values[-1], *gradients)]

        arrays = np.random.default_rng(seed).uniform(-2, 2, (2, SIDE, SIDE)).astype(np.float32)
        inputs = [Tensor(a).shard(*layout) if is_sharded else Tensor(a) for a, layout in zip(arrays, layouts)]
        Tensor.manual_seed(seed)
        results = wrap(program)(*(x.realize().requires_grad_() for x in inputs))
        Tensor.realize(*results)
        return results

    for ours, whole in zip(run(True, tgd.jit if seed % 2 else lambda f: f), run(False, lambda f: f)):
        assert_same(ours, whole, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_on_random_shardings(cluster, seed):
    check_random_program(cluster, seed)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100))])
def test_random_programs_on_even_shardings(cluster, seed):
    check_random_program(cluster, seed, is_even=True)


@pytest.mark.parametrize("layouts", [(0, 0), (0, None), (1, 0), (None, 1)])
def test_devices_that_do_the_same_are_compiled_for_once(hosts, monkeypatch, layouts):
    def program(a, b, place):
        a, b = (place(x, axis) for x, axis in zip((a, b), layouts))
        drawn = a * Tensor.rand(SIDE, SIDE, device=a.device) + a.arange(SIDE, device=hosts[1]).to(a.device)
        product = place(drawn, 0) @ place(b, None) if layouts[0] == 0 else place(drawn, None) @ b
        sums = place((b * b).sum(layouts[1] or 0, keepdim=True).expand(SIDE, SIDE), None)
        return product, sums, place(sums, 1).to(hosts[2]) * 2, b[Tensor(ORDER, hosts[0])], drawn.max().to(hosts[1])

    def run(place):
        Tensor.manual_seed(0)
        results = program(*(Tensor(array, hosts[0]) for array in arrays), place)
        results[0].realize(*results[1:])
        return results

    arrays, lowered, lower = floats(2, SIDE, SIDE), [], compile.lower
    expected = run(lambda x, axis: x)
    monkeypatch.setattr(compile, "lower", lambda kernel, *rest: lowered.append(kernel) or lower(kernel, *rest))
    for ours, whole in zip(run(lambda x, axis: x.shard(hosts, axis)), expected, strict=True):
        assert_same(ours, whole, rtol=1e-5, atol=1e-5)
    assert any(isinstance(kernel.output.device, Ranks) for kernel in lowered)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 200))
def test_many_random_programs_on_random_shardings(cluster, seed):
    check_random_program(cluster, seed)


def peer_bytes(cluster, tensor):
    before = cluster.stats()["peer_bytes"]
    tensor.realize()
    return cluster.stats()["peer_bytes"] - before


def test_work_stays_where_the_data_is(cluster, hosts):
    a, w = floats(9, 16), floats(16, 12)
    x, replicated = Tensor(a).shard(hosts, 0).realize(), Tensor(w).shard(hosts).realize()
    rows = (x @ replicated).softmax()[1:8].reshape(7, 3, 4).pad((1, 1, 0, 0, 3, 0))
    assert rows.device == hosts and peer_bytes(cluster, rows) == 0
    assert peer_bytes(cluster, Tensor.rand(99, 99).shard(hosts, 1)) == 0
    # Columns, then rows: one exchange of the result, from each host to the two others.
    up, down = Tensor(w).shard(hosts, 1).realize(), Tensor(w.T).shard(hosts, 0).realize()
    mlp = (Tensor(a).shard(hosts).realize() @ up).relu() @ down
    assert peer_bytes(cluster, mlp) == 6 * a.nbytes
    assert_same(mlp, np.maximum(a @ w, 0) @ w.T, atol=1e-4)


def test_each_device_holds_only_its_part(cluster, hosts):
    free = [device.memory_free for device in hosts]
    x = Tensor.ones(10, 100).shard(hosts, 0, [7, 0, 3]).realize()
    x += Tensor(floats(10, 100))
    x.realize()
    assert [before - device.memory_free for before, device in zip(free, hosts)] == [2800, 0, 1200]


def test_assign_keeps_the_layout_of_a_tensor_that_is_not_yet_computed(cluster, hosts):
    array = floats(6, 100)
    before = cluster.stats()["memory_used"]
    x = (Tensor.ones(6, 100).shard(hosts, 0) * 2).assign(Tensor(array).shard(hosts[::-1], 1)).realize()
    assert (x.device, cluster.stats()["memory_used"] - before) == (hosts, array.nbytes)
    assert_same(x, array)


def test_a_gather_across_parts_keeps_every_bit(hosts):
    array = np.float32([-0.0, np.inf, 0.0, np.nan])
    assert Tensor(array).shard(hosts, 0)[Tensor([0, 1, 2, 3])].numpy().tobytes() == array.tobytes()


def test_sharded_tensors_are_values(hosts):
    array = floats(6, 4)
    source = Tensor(array)
    replicated = source.shard(hosts).realize()
    rows = replicated.shard(hosts, 0).realize()
    head = rows[:4].realize()
    for tensor, value in ((replicated, 1), (rows, 2), (source, 3)):
        tensor[0] = value
        tensor.realize()
    assert [t.tolist()[0][0] for t in (replicated, rows, source, head)] == [1, 2, 3, array[0, 0]]
    source[1:3] = rows[:2]
    assert source.device is hosts[0] and source.tolist()[1] == [2] * 4


def test_variables_work_along_other_axes(hosts):
    array, n = floats(6, 8), Variable("n", 1, 8)
    x = Tensor(array).shard(hosts, 0)
    head = tgd.jit(lambda count: (x[:, :count] * 2, x[:, :count].sum(0)))
    for count in (3, 8):
        for ours, expected in zip(head(n.bind(count)), (array[:, :count] * 2, array[:, :count].sum(0))):
            assert_same(ours, expected)


@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 7, 3), None), ((5, 7, 3), 1), ((2, 3 << 20), 1), ((5000, 500), 0), ((0, 4), 1)]
)
def test_a_file_goes_straight_to_its_shards_and_back(cluster, hosts, tmp_path, shape, axis):
    array = floats(*shape)
    safetensors.numpy.save_file({"x": array}, tmp_path / "in")
    x = tgd.load(tmp_path / "in")["x"].shard(hosts, axis)
    assert peer_bytes(cluster, x) == 0
    tgd.save({"x": x}, tmp_path / "out")
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "out")["x"], array)


def test_labels_may_be_split_or_not(hosts):
    scores, labels = floats(7, 5), integers(7, low=0, high=5)
    expected = Tensor(scores).cross_entropy(Tensor(labels))
    for targets in (Tensor(labels), Tensor(labels).shard(hosts, 0)):
        assert_same(Tensor(scores).shard(hosts, 0).cross_entropy(targets), expected)


def test_mistakes_in_sharding(hosts):
    x = Tensor.ones(4, 2)
    for error, mistake in (
        (ValueError, lambda: x.shard([])),
        (ValueError, lambda: x.shard([hosts[0], hosts[0]])),
        (ValueError, lambda: x.shard(hosts, 0, [2, 2, 1])),
        (ValueError, lambda: x.shard(hosts) + x.shard(hosts[:2])),
        (ValueError, lambda: x.shard(hosts).buffer),
        (IndexError, lambda: x.shard(hosts, 2)),
        (TypeError, lambda: x.shard(["gpu0"])),
    ):
        with pytest.raises(error):
            mistake()


def test_a_slice_that_is_one_devices_whole_part_is_a_value_of_its_own(hosts):
    values = np.arange(8, dtype=np.float32)
    x = Tensor(values).shard(hosts[:2], 0).realize()
    first, second = x[:4].realize(), x[4:].to(hosts[1]).realize()
    x.assign(x + 1).realize()
    first.assign(first * 2).realize()
    assert [each.tolist() for each in (x, first, second)] == [[*values + 1], [*values[:4] * 2], [*values[4:]]]
