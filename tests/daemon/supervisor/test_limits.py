"""What one client may take of a host, and what happens past that."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import reduce

import numpy as np
import psutil
import pytest
from support.daemons import eventually, secure, spinning

import tgd
from tgd import ExecItem, Tensor
from tgd.client.cluster.hosts import Host
from tgd.client.cluster.status import fetch_status
from tgd.runtime.expr import Apply
from tgd.runtime.wire.base import CHUNK, INLINE, MAX_QUEUED, MAX_SOURCE, MAX_STEPS, WINDOW

MIB = 1 << 20


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    flags = ("--memory-limit", "64M", "--client-memory", "48M", "--max-clients", "4")
    with secure(tmp_path_factory.mktemp("host"), *flags) as started:
        yield started


def use(cluster, size):
    buffer = cluster.devices[0].alloc(size)
    buffer.view(0, 1).read()
    return buffer


def test_the_limit_holds_for_all_together_the_share_for_each_and_spare_memory_is_given_up(daemon):
    with tgd.connect(daemon.invited) as first:
        assert first.devices[0].memory_total == 48 * MIB
        held = use(first, 40 * MIB)
        with pytest.raises(tgd.OutOfMemory, match=r"for alloc \(test_limits.py:\d+\); 8\.0 MiB of 48\.0 MiB is free"):
            use(first, 16 * MIB)
        with tgd.connect(daemon.invited) as second:
            with pytest.raises(tgd.OutOfMemory, match=r"cannot hold 32\.0 MiB for alloc \(test_limits.py:\d+\); 24\.0"):
                use(second, 32 * MIB)
            assert second.devices[0].memory_free == 24 * MIB
            held.free()
            first.synchronize()
            held = use(second, 48 * MIB)
        assert use(first, 48 * MIB).size == 48 * MIB


def test_running_out_spoils_only_what_depends_on_it(daemon):
    with tgd.connect(daemon.invited):
        small = Tensor(np.ones((4096, 1), np.float32))
        large = (small @ small.T).realize()
        with pytest.raises(tgd.OutOfMemory, match=r"64\.0 MiB for matmul \(test_limits.py:\d+\)"):
            large.sum().item()
        assert small.sum().item() == 4096


def test_an_upload_that_cannot_fit_is_refused_before_it_is_sent(daemon):
    with tgd.connect(daemon.invited) as cluster:
        held = use(cluster, 16 * MIB)
        for shape in ((1 << 20, 1 << 20), (1, 1 << 40), (40 * MIB,)):
            with pytest.raises(tgd.OutOfMemory, match=r"cannot hold .* \(test_limits.py:\d+\)"):
                Tensor(np.broadcast_to(np.uint8(1), shape))
        with pytest.raises(tgd.OutOfMemory):
            cluster.devices[0].alloc(40 * MIB).write(bytes(40 * MIB))
        assert cluster.stats()["bytes_sent"] < MIB
        held.free()
        assert Tensor(np.broadcast_to(np.uint8(1), 40 * MIB)).numpy().all()


def test_clients_are_served_side_by_side_up_to_the_cap(daemon):
    clusters = [tgd.connect(daemon.invited) for _ in range(4)]
    try:
        tensors = [Tensor([number], cluster.devices[0]).realize() for number, cluster in enumerate(clusters)]
        with pytest.raises(tgd.AuthError, match="4 clients at most"):
            tgd.connect(daemon.invited)
        clusters[0].close()
        with tgd.connect(daemon.invited):
            assert [tensor.item() for tensor in (*tensors[1:], Tensor([9]))] == [1, 2, 3, 9]
    finally:
        for cluster in clusters:
            cluster.close()


def test_a_client_that_runs_ahead_is_held_back(daemon):
    with tgd.connect(daemon.invited) as cluster, ThreadPoolExecutor(1) as pool:
        [device] = cluster.devices
        flag, _ = spinning(device)
        stuck = device.alloc(CHUNK)
        program = device.compile("__kernel void f(__global volatile int *x, __global int *y) { while (!x[0]) {} }")
        cluster.run([ExecItem.kernel(program, "f", [flag, stuck], global_size=(1,))])
        written = []
        writer = pool.submit(lambda: [written.append(stuck.write(bytes(CHUNK))) for _ in range(1000)])
        eventually(lambda: len(written) > 20)
        assert not wait([writer], 1).done
        assert len(written) <= WINDOW // CHUNK
        assert cluster._pool.lock.inner.acquire(timeout=30)  # it holds up no other thread
        cluster._pool.lock.inner.release()
        cluster.close()
        with pytest.raises(tgd.Error, match="closed"):
            writer.result(30)


@pytest.fixture(scope="module")
def patient():
    with tgd.local(hosts=2, devices=2, timeout=200) as cluster:
        yield cluster


@pytest.mark.parametrize("work", ["eager", "jit", "file"])
def test_a_thread_that_waits_for_credit_holds_up_no_other(patient, tmp_path, work):
    (busy, beside, elsewhere, *_), size = patient.devices, WINDOW + 4 * CHUNK
    x, progress = Tensor([1], busy), []
    (x + 1).item()
    if work == "file":
        tgd.save({"x": Tensor(np.zeros(size, "u1"), busy)}, tmp_path / "large.safetensors")
    step = {
        "eager": lambda: (x + 1).realize(),
        "jit": tgd.jit(lambda: x + 1),
        "file": lambda: (tgd.load(tmp_path / "large.safetensors", busy)["x"][:1] + 1).realize(),
    }[work]
    connection, steps = busy._connection, 1 if work == "file" else 600
    with ThreadPoolExecutor(2) as pool:
        # An engine that is stopped returns no credit.
        with stopped_engine(busy):
            ahead = pool.submit(lambda: [progress.append(step()) for _ in range(steps)])
            eventually(lambda: connection.sleepers)
            assert pool.submit(lambda: (Tensor([1], elsewhere) + 1).item()).result(30) == 2
            sent = pool.submit(lambda: (Tensor([2], beside) + 1).realize()).result(30)
            assert not ahead.done()
        ahead.result(60)
    assert (sent.item(), progress[-1].item()) == (3, 1 if work == "file" else 2)


@contextlib.contextmanager
def stopped_engine(device):
    [status] = fetch_status([Host.parse(device.host)], 10)
    (engine := psutil.Process(status.clients[0].engine)).suspend()
    try:
        yield
    finally:
        engine.resume()


def test_small_transfers_do_not_pile_up_behind_a_long_kernel():
    with ThreadPoolExecutor(1) as pool, tgd.local(hosts=2) as cluster:
        source, target = (device.alloc(INLINE) for device in cluster.devices)
        flag, spin = spinning(cluster.devices[1])
        cluster.run([spin, ExecItem.copy(target, flag, 4)])
        graph, replays = cluster.capture([ExecItem.copy(target, source)] * 160), []
        sender = pool.submit(lambda: [replays.append(graph.replay()) for _ in range(250)])
        assert not wait([sender], 2).done
        assert 0 < len(replays) * 160 * INLINE < 2 * WINDOW


def test_running_out_of_descriptors_ends_no_session(daemon):
    supervisor = psutil.Process(daemon.process.pid)
    with tgd.connect(daemon.invited):
        kept, limits = Tensor([1]).realize(), supervisor.rlimit(psutil.RLIMIT_NOFILE)
        supervisor.rlimit(psutil.RLIMIT_NOFILE, (8, limits[1]))
        time.sleep(1)
        supervisor.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert (kept.item(), len(daemon.status().clients)) == (1, 1)


def test_a_client_that_ignores_its_credit_and_never_reads_is_refused(daemon):
    with tgd.connect(daemon.invited) as cluster:
        buffer = use(cluster, CHUNK)
        connection, engine = buffer.device._connection, psutil.Process(daemon.status().clients[0].engine)
        before = engine.memory_info().rss
        with cluster._pool.lock:
            for _ in range(2000):
                connection.read(buffer.handle, 0, CHUNK)
                connection.flush()
            eventually(lambda: not daemon.status().clients[0].is_busy)
            assert engine.memory_info().rss - before < 2 * MAX_QUEUED
        with pytest.raises(tgd.ProtocolError, match="left unread"):
            cluster.synchronize()


def test_what_is_too_large_is_refused_before_it_is_sent(cluster):
    device = cluster.devices[0]
    x, y = device.alloc(4), device.alloc(4)
    with pytest.raises(ValueError, match=f"limited to {MAX_SOURCE} bytes"):
        device.compile("é" * (MAX_SOURCE // 2 + 1))
    with pytest.raises(ValueError, match=f"the limits are {MAX_STEPS}"):
        cluster.run([ExecItem.copy(y, x)] * (MAX_STEPS + 1))
    with pytest.raises(ValueError, match="nest"):
        ExecItem.copy(y, x, reduce(lambda size, _: Apply("min", size, 4), range(100), 4))
    x.write(b"fine")
    cluster.run([ExecItem.copy(y, x)] * 2)
    assert y.read() == b"fine"
