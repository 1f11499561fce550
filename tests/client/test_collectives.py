import contextlib
import functools
import itertools
from collections import Counter

import msgspec
import numpy as np
import pytest
from support.reference import assert_same, floats, integers

import tgd
from tgd import Tensor
from tgd.client.cluster import routes
from tgd.runtime.collectives import fastest, rounds

GROUPS = {
    "one device": [0],
    "one host": [1, 0],
    "two hosts": [0, 2],
    "three hosts": [4, 0, 2],
    "mixed": [0, 2, 1, 5, 4],
}


def check_all(devices, rows):
    """Integers, whose sums are the same in any order."""
    arrays = [integers(rows, 3, low=-999, high=999) for _ in devices]
    tensors, count = [Tensor(array, device) for array, device in zip(arrays, devices)], len(devices)
    cut = [np.array_split(array, count) for array in arrays]
    cases = [
        (tgd.all_reduce(tensors), [sum(arrays)] * count),
        (tgd.all_reduce(tensors, "max"), [np.max(arrays, 0)] * count),
        (tgd.reduce_scatter(tensors, "min"), np.array_split(np.min(arrays, 0), count)),
        (
            tgd.all_gather([t[n:] for n, t in enumerate(tensors)]),
            [np.concatenate([a[n:] for n, a in enumerate(arrays)])] * count,
        ),
        (tgd.broadcast(tensors[-1], devices), [arrays[-1]] * count),
        (tgd.all_to_all(tensors), [np.concatenate(parts) for parts in zip(*cut)]),
    ]
    Tensor.realize(*(tensor for got, _ in cases for tensor in got))
    for got, expected in cases:
        assert [tensor.device for tensor in got] == list(devices)
        for ours, theirs in zip(got, expected):
            assert_same(ours, theirs)


@pytest.mark.parametrize("rows", [4, 6, 100_003])
@pytest.mark.parametrize("group", GROUPS)
def test_every_collective(cluster, group, rows):
    check_all([cluster.devices[number] for number in GROUPS[group]], rows)


@pytest.mark.parametrize("rows", [5, 100_004])
@pytest.mark.parametrize("group", ["two hosts", "mixed"])
def test_with_a_daemon_that_does_not_know_the_step(cluster, monkeypatch, group, rows):
    old = cluster.devices[2]
    monkeypatch.setattr(old, "info", msgspec.structs.replace(old.info, takes_collectives=False))
    check_all(devices := [cluster.devices[number] for number in GROUPS[group]], rows)
    items = Tensor.schedule(*tgd.all_reduce([Tensor.empty(rows, device=device) for device in devices]))
    assert "collective" not in {item.kind for item in items}


@pytest.mark.parametrize("algorithm", ["direct", "tree", "ring"])
def test_each_algorithm_on_each_type_and_size(cluster, hosts, monkeypatch, algorithm):
    monkeypatch.setattr(routes, "fastest", lambda *_: algorithm)
    extra = ["direct", "tree", "ring"].index(algorithm)  # so that each has structures, and so graphs, of its own
    for dtype, size in (("int8", 1), ("bool", 70), ("bfloat16", 40_000), ("float64", 2_000_000)):
        arrays = [
            integers(size + extra, low=0, high=3).astype(tgd.Tensor.empty(dtype=dtype).dtype.dtype) for _ in hosts
        ]
        totals = tgd.all_reduce([Tensor(array, device) for array, device in zip(arrays, hosts)], "max")
        for total in totals:
            assert np.array_equal(total.numpy(), functools.reduce(np.maximum, arrays))


@pytest.mark.parametrize("algorithm", ["tree", "ring"])
def test_the_rounds_leave_every_host_with_each_part_once(algorithm):
    for count in range(2, 40):
        held = [[[rank] for _ in range(count)] for rank in range(count)]
        for distance, sent, received, combines in rounds("all_reduce", algorithm, count):
            messages = [{(rank + at) % count: held[rank][(rank + at) % count] for at in sent} for rank in range(count)]
            for rank in range(count):
                message = messages[(rank - distance) % count]
                assert list(message) == [(rank + at) % count for at in received]
                for block, parts in message.items():
                    held[rank][block] = parts + held[rank][block] * combines
        assert all(sorted(parts) == list(range(count)) for blocks in held for parts in blocks)
        assert sum(len(each.sent) for each in rounds("all_reduce", algorithm, count)) == 2 * (count - 1)


def test_the_algorithm_follows_the_size_and_the_links():
    def ethernet(distance):
        return 0.3e-3, 117e6

    assert [fastest("all_reduce", size, 8, ethernet) for size in (4 << 10, 1 << 20, 1 << 30)] == [
        "direct",
        "tree",
        "ring",
    ]
    assert fastest("all_reduce", 4 << 10, 32, ethernet) == "tree"
    assert fastest("all_reduce", 1 << 20, 8, lambda distance: (0.3e-3, 117e6 if distance == 1 else 12e6)) == "ring"


def test_a_failure_on_one_host_reaches_all_and_the_next_collective_works(cluster, hosts):
    tensors = [Tensor.ones(60_000, device=device).realize() for device in hosts]
    huge = Tensor.empty(1 << 38, device=hosts[1]).realize()
    spoiled = [tensors[0], huge[:60_000] + 1, tensors[2]]
    for total in (*tgd.all_reduce(spoiled), *tgd.all_to_all(spoiled)):
        with pytest.raises(tgd.OutOfMemory):
            total.numpy()
    with contextlib.suppress(tgd.OutOfMemory):
        cluster.synchronize()
    assert all((total.numpy() == 3).all() for total in tgd.all_reduce(tensors))


def test_eight_daemons():
    with tgd.local(hosts=8) as cluster:
        for rows in (9, 30_000):
            check_all(cluster.devices, rows)
        check_all(cluster.devices[:7], 300_000)
        ones = [Tensor.empty(1 << 20, device=device).realize() for device in cluster.devices]
        assert [item.kind for item in Tensor.schedule(*tgd.all_reduce(ones))] == ["collective"]
        assert [item.kind for item in Tensor.schedule(*tgd.all_to_all(ones)) if item.kind != "copy"] == ["collective"]


@pytest.mark.parametrize("shape", [(3, 6, 9), (3, 3, 3), (6, 3, 300_000)])
@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(range(3), 2)))
def test_an_even_split_moves_to_another_axis_in_one_step(cluster, hosts, shape, old, new):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    moved = Tensor(array).shard(hosts, old).realize().shard(hosts, new).contiguous()
    items = Tensor.schedule(moved)
    assert [item.name for item in items if item.kind in ("collective", "transfer")] == ["all_to_all"]
    cluster.run(items)
    assert np.array_equal(moved.numpy(), array)


@pytest.mark.parametrize("size", [1000, 200_000])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_every_device_gets_the_same_bits(cluster, monkeypatch, size, is_mixed):
    if is_mixed:
        odd = cluster.devices[2]
        monkeypatch.setattr(odd, "info", msgspec.structs.replace(odd.info, name="another make", kind="gpu"))
        size += 1  # a structure that has no plan yet
    arrays = [floats(size) * 10.0**number for number in range(len(cluster.devices))]
    first, *others = (t.numpy() for t in tgd.all_reduce([Tensor(a, d) for a, d in zip(arrays, cluster.devices)]))
    assert all(other.tobytes() == first.tobytes() for other in others)
    np.testing.assert_allclose(first, np.sum(arrays, 0, dtype=np.float64), atol=0.05)


@pytest.mark.parametrize("group", ["two hosts", "three hosts", "mixed"])
def test_a_large_all_reduce_moves_the_least_that_it_can_and_none_through_the_client(cluster, group):
    devices, size = [cluster.devices[number] for number in GROUPS[group]], 64 << 20
    tensors = [Tensor.full(size // 4, 2.0 + number, device=device).realize() for number, device in enumerate(devices)]
    before = cluster.stats()
    for result in (results := tgd.all_reduce(tensors)):
        result.realize()
    spent = {key: value - before[key] for key, value in cluster.stats().items()}
    assert spent["peer_bytes"] == 2 * (len({device.host for device in devices}) - 1) * size
    assert spent["bytes_sent"] + spent["bytes_received"] < 64 << 10
    assert (results[-1].numpy() == sum(2.0 + number for number in range(len(devices)))).all()


def test_a_broadcast_is_handed_on_by_the_hosts_that_have_it():
    with tgd.local(hosts=5) as cluster:
        for size, most in ((10, 4), (50_000, 3), (100_000, 3), (3_000_000, 2)):
            array = np.arange(size, dtype=np.int32)
            copies = tgd.broadcast(Tensor(array, cluster.devices[1]).realize(), cluster.devices)
            items = Tensor.schedule(*copies)
            assert max(Counter(item.reads[0].device for item in items if item.kind == "transfer").values()) == most
            cluster.run(items)
            assert all(np.array_equal(copy.numpy(), array) for copy in copies)


def test_devices_of_one_host_use_no_socket(cluster):
    before = cluster.stats()["peer_bytes"]
    assert tgd.all_reduce([Tensor([1, 2], device) for device in cluster.devices[:2]])[1].tolist() == [2, 4]
    assert cluster.stats()["peer_bytes"] == before


def test_collectives_replay_many_at_a_time_with_one_message_to_each_host(cluster, hosts):
    step = tgd.jit(lambda tensors: [(total + 1) % 1000 for total in tgd.all_reduce(tensors)])
    tensors, expected = step([Tensor(np.zeros(100_000, np.int32), device) for device in hosts]), 1
    before = cluster.stats()["messages_sent"]
    for _ in range(50):
        tensors, expected = step(tensors), (3 * expected + 1) % 1000
    assert cluster.stats()["messages_sent"] - before == 150
    assert all((tensor.numpy() == expected).all() for tensor in tensors)


def test_a_collective_has_a_gradient(hosts):
    tensors = [Tensor([1.0, 2.0, 3.0], device, requires_grad=True) for device in hosts]
    sum(part.sum().to(hosts[0]) * 10**n for n, part in enumerate(tgd.reduce_scatter(tensors))).backward()
    assert [(t.grad.device, t.grad.tolist()) for t in tensors] == [(device, [1, 10, 100]) for device in hosts]


def test_mismatches_are_refused_before_anything_is_sent(cluster, hosts):
    a = Tensor.ones(4, device=hosts[0])
    before = cluster.stats()["bytes_sent"]
    for collective in (tgd.all_reduce, tgd.reduce_scatter, tgd.all_gather, tgd.all_to_all):
        for error, other in (
            (ValueError, Tensor.ones(4, 1, device=hosts[1])),
            (TypeError, Tensor.ones(4, device=hosts[1], dtype="int32")),
            (ValueError, a),
        ):
            with pytest.raises(error, match=collective.__name__):
                collective([a, other])
    with pytest.raises(ValueError, match="mean"):
        tgd.all_reduce([a], "mean")
    with pytest.raises(ValueError, match="reduce_scatter"):
        tgd.reduce_scatter([a.sum()])
    for arguments in (([a], hosts), (a, hosts[1])):
        with pytest.raises(TypeError, match="broadcast"):
            tgd.broadcast(*arguments)
    assert cluster.stats()["bytes_sent"] == before
