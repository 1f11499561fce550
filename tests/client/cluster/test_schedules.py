"""The schedule layer, with hand-written kernels and no Tensor."""

import itertools
import threading

import numpy as np
import pytest

import tgd
from tgd import ExecItem

SOURCE = """
__kernel void scale(__global float *x, float factor) { x[get_global_id(0)] *= factor; }
__kernel void add(__global float *sum, __global const float *x) { sum[get_global_id(0)] += x[get_global_id(0)]; }
__kernel void fill(__global float *x, int value) { x[get_global_id(0)] = value; }
"""
RAMP = np.arange(256, dtype=np.float32)


@pytest.fixture(scope="module")
def programs(cluster):
    return {device: device.compile(SOURCE) for device in cluster.devices}


@pytest.fixture
def launch(programs):
    def item(name, target, *args, count=256, **options):
        program = programs[target.device]
        return ExecItem.kernel(program, name, [target, *args], global_size=(count,), writes=[target], **options)

    return item


def holding(device, array):
    buffer = device.alloc(array.nbytes)
    buffer.write(array)
    return buffer


def floats(buffer):
    return np.frombuffer(buffer.read(), np.float32).tolist()


@pytest.mark.parametrize("size", [0, 1, 40_000, (1 << 20) + 1, 50 << 20])
def test_bytes_go_up_across_and_down_intact(cluster, size):
    data = np.random.default_rng(size).bytes(size)
    first, sibling, remote = cluster.devices[:3]
    stops = [device.alloc(size) for device in (first, first, sibling, remote)]
    before = cluster.stats()
    stops[0].write(data)
    items = [ExecItem.copy(dst, src) for src, dst in itertools.pairwise(stops)]
    cluster.run(items)
    assert [item.kind for item in items] == ["copy", "copy", "transfer"]
    assert stops[-1].read() == data
    after = cluster.stats()
    assert after["peer_bytes"] - before["peer_bytes"] == size
    for direction in ("bytes_sent", "bytes_received"):
        assert size <= after[direction] - before[direction] < size + 8000


def test_written_data_may_change_at_once(cluster):
    array = np.ones(8 << 20, np.uint8)
    buffer = holding(cluster.devices[0], array)
    array[:] = 2
    assert set(buffer.read()) == {1}


def test_a_long_run_of_tiny_kernels_keeps_its_order_in_every_replay(cluster, programs):
    device = cluster.devices[0]
    a, b = (holding(device, np.ones(1, np.float32)) for _ in range(2))
    sums = [ExecItem.kernel(programs[device], "add", pair, global_size=(1,)) for pair in ([a, b], [b, a])]
    graph, first, second = cluster.capture(sums * 10), *np.ones(2, np.float32)
    for _ in range(4):
        graph.replay()
        for _ in range(10):
            first += second
            second += first
        assert floats(b) == [second]


def test_replays_that_queue_behind_another_host_each_keep_their_own_arguments(cluster, launch):
    near, far = cluster.devices[0], cluster.devices[2]
    source, arrived, total = holding(far, RAMP), near.alloc(RAMP.nbytes), near.placeholder(RAMP.nbytes)
    steps = [launch("fill", total, tgd.Variable("start", 0, 99)), *[launch("add", total, arrived)] * 20]
    graph = cluster.capture([ExecItem.copy(arrived, source), *steps])
    totals = [near.alloc(RAMP.nbytes) for _ in range(30)]
    for start, buffer in enumerate(totals):
        graph.replay({total: buffer}, {"start": start})
    assert list(map(floats, totals)) == [(start + 20 * RAMP).tolist() for start in range(30)]


def test_views_share_memory(cluster, launch):
    buffer = holding(cluster.devices[0], RAMP)
    buffer.view(4, 8).write(np.float32([-1, -2]))
    cluster.run([launch("scale", buffer.view(512, 512), np.float32(2), count=128)])
    assert floats(buffer) == [0, -1, -2, *RAMP[3:128], *RAMP[128:] * 2]
    with pytest.raises(ValueError, match="multiple of"):
        cluster.run([launch("scale", buffer.view(4, 4), np.float32(2), count=1)])


def test_a_graph_runs_only_when_replayed_and_with_one_message_to_each_host(cluster, hosts, launch):
    x, arrived, total = holding(hosts[0], RAMP), hosts[1].alloc(1024), holding(hosts[1], RAMP * 0)
    graph = cluster.capture(
        [launch("scale", x, np.float32(2)), ExecItem.copy(arrived, x), launch("add", total, arrived)]
    )
    assert floats(x) == RAMP.tolist()
    before = cluster.stats()
    for _ in range(5):
        graph.replay()
    after = cluster.stats()
    assert floats(total) == (RAMP * 62).tolist()
    assert after["messages_sent"] - before["messages_sent"] == 10
    assert after["kernels"] - before["kernels"] == 10


def test_a_binding_lasts_one_replay_and_views_follow_it(cluster, launch):
    first, second = (holding(cluster.devices[0], RAMP) for _ in range(2))
    graph = cluster.capture([launch("scale", first.view(512, 512), np.float32(2), count=128)])
    for buffers in ({first: second}, None, {first: second}):
        graph.replay(buffers)
    assert (floats(first)[-1], floats(second)[-1], floats(second)[1]) == (510, 1020, 1)


def test_variables_set_arguments_launches_and_lengths(cluster, hosts, launch):
    n = tgd.Variable("n", 0, 256)
    x, y = hosts[0].alloc(1024), holding(hosts[1], RAMP * 0)
    graph = cluster.capture([launch("fill", x, n + 1, count=n), ExecItem.copy(y, x, n * 4)])
    for value in (5, 3, 0):
        graph.replay(variables={n: value})
    assert floats(y)[:6] == [4, 4, 4, 6, 6, 0]
    for variables in ({}, {"n": 257}, {"n": 1, "m": 1}, {"n": 1.5}):
        with pytest.raises(ValueError, match="variable"):
            graph.replay(variables=variables)


def test_many_replays_around_a_ring_keep_their_order(cluster, hosts, launch):
    stops = [holding(device, np.zeros(65536, np.float32)) for device in hosts]
    ones = [holding(device, np.ones(256, np.float32)) for device in hosts]
    items = []
    for here, there, one in zip(stops, stops[1:] + stops[:1], ones):
        items += [launch("add", here, one), ExecItem.copy(there, here)]
    graph = cluster.capture(items)
    for _ in range(400):  # more than the client's credit covers
        graph.replay()
    assert floats(stops[0])[:2] == [1200, 1200]


def test_a_prefetched_buffer_costs_no_message_and_is_never_stale(cluster, launch):
    x = holding(cluster.devices[0], RAMP)
    graph = cluster.capture([launch("scale", x, np.float32(2))])
    graph.replay(prefetch=[x])
    before = cluster.stats()["messages_sent"]
    assert floats(x)[1] == 2
    assert cluster.stats()["messages_sent"] == before
    graph.replay()
    assert floats(x)[1] == 4
    graph.replay(prefetch=[x])
    x.view(4, 4).write(np.float32(7))
    assert floats(x)[1] == 7


def test_memory_returns_when_freed_or_dropped(cluster):
    device = cluster.devices[0]
    before, free = cluster.stats()["memory_used"], device.memory_free
    kept, dropped = device.alloc(1000), device.alloc(2000)
    assert (cluster.stats()["memory_used"] - before, free - device.memory_free) == (3000, 3000)
    kept.free()
    del dropped
    assert cluster.stats()["memory_used"] == before
    with pytest.raises(ValueError, match="freed"):
        kept.read()


def test_a_build_error_spoils_only_what_depends_on_it(cluster, hosts, launch):
    bad, good, far = holding(hosts[0], RAMP), holding(hosts[0], RAMP), hosts[1].alloc(1024)
    broken = ExecItem.kernel(
        hosts[0].compile("__kernel void f(__global float *x) { oops; }"), "f", [bad], global_size=(1,)
    )
    cluster.run([broken, launch("scale", good, np.float32(2)), ExecItem.copy(far, bad)])
    with pytest.raises(tgd.CompileError, match="oops") as caught:
        far.read()
    assert hosts[0].host in str(caught.value)
    assert floats(good)[1] == 2
    cluster.synchronize()  # it has been reported
    bad.write(RAMP)
    assert floats(bad) == RAMP.tolist()


@pytest.mark.parametrize(
    ("name", "args", "error", "words"),
    [
        ("nothing", [], tgd.CompileError, "no kernel 'nothing'"),
        ("scale", [], tgd.DeviceError, "takes 2 arguments"),
        ("scale", [np.int8(1)], tgd.DeviceError, "scale"),
    ],
)
def test_a_wrong_launch_shows_at_synchronize(cluster, launch, name, args, error, words):
    cluster.run([launch(name, holding(cluster.devices[0], RAMP), *args)])
    with pytest.raises(error, match=words):
        cluster.synchronize()
    cluster.synchronize()


def test_only_writes_of_all_of_a_spoiled_buffer_mend_it(cluster, hosts, launch):
    size = (2 << 20) + 4
    spoiled = hosts[0].alloc(size)
    cluster.run(
        [launch("nothing", spoiled), *(ExecItem.copy(spoiled, device.alloc(4), 4) for device in cluster.devices)]
    )
    with pytest.raises(tgd.CompileError):
        spoiled.read()
    spoiled.write(bytes(size))
    assert spoiled.read() == bytes(size)


def test_running_out_of_memory_leaves_the_session_usable(cluster):
    device = cluster.devices[0]
    with pytest.raises(tgd.OutOfMemory, match="cannot hold"):
        device.alloc(device.memory_total + 1).view(0, 4).read()
    assert floats(holding(device, RAMP)) == RAMP.tolist()


def test_mistakes_are_refused_before_anything_is_sent(cluster, hosts, launch):
    x, other = hosts[0].alloc(1024), hosts[1].alloc(1024)
    graph = cluster.capture([launch("scale", x, np.float32(2))])
    for mistake in (
        lambda: x.write(bytes(1025)),
        lambda: x.view(1000, 25),
        lambda: hosts[0].alloc(-1),
        lambda: ExecItem.copy(x, other.view(0, 4)),
        lambda: ExecItem.copy(x.view(0, 8), x.view(4, 8)),
        lambda: launch("add", x, other),
        lambda: launch("scale", x, np.float32(2), local_size=(7,)),
        lambda: launch("scale", x, np.float32(2), count=1 << 64),
        lambda: launch("\udc80", x),
        lambda: hosts[0].compile("// \udc80"),
        lambda: graph.replay({x: other}),
        lambda: graph.replay({other: other}),
        lambda: cluster.run([launch("scale", hosts[0].placeholder(1024), np.float32(2))]),
    ):
        with pytest.raises(ValueError):
            mistake()
    with pytest.raises(TypeError, match=r"np\.float32"):
        launch("scale", x, 2.0)
    cluster.synchronize()


def test_threads_share_a_cluster(cluster, launch):
    results = {}

    def work(number):
        x = holding(cluster.devices[number], RAMP)
        for _ in range(10):
            cluster.run([launch("scale", x, np.float32(2))])
            results[number] = floats(x)[1]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(4), 1024)
