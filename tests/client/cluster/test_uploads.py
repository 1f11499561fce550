"""Tensors go from their files to all hosts at once, and a replicated one leaves the client once."""

import contextlib
import signal
import socket

import numpy as np
import pytest
import safetensors.numpy
from support.daemons import eventually, family, secure
from support.gguf_models.files import FIXTURES

import tgd
from tgd.client.lazy.values import buffers_of, send_unsent

PICK = np.random.default_rng(0)
ARRAYS = {
    "large": PICK.standard_normal((1500, 1000), np.float32),
    **{f"small{number}": PICK.standard_normal((30, 100), np.float32) for number in range(20)},
    "tiny": np.arange(3, dtype=np.float32),
}
SIZE = sum(array.nbytes for array in ARRAYS.values())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    safetensors.numpy.save_file(ARRAYS, path := tmp_path_factory.mktemp("model") / "weights.safetensors")
    return path


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(secure(tmp_path_factory.mktemp("host"))) for _ in range(2)]


def replicate(cluster, path, devices, names=ARRAYS):
    """The bytes that it takes from the client, and between the hosts, as multiples of the tensors' size."""
    before, stored = cluster.stats(), tgd.load(path, devices[0])
    tensors = {name: stored[name].shard(devices) for name in names}
    tgd.Tensor.realize(*tensors.values())
    after = cluster.stats()
    for name, tensor in tensors.items():
        assert [buffer.read() == ARRAYS[name].tobytes() for buffer in buffers_of(tensor._node)] == [True] * len(devices)
    cluster.synchronize()
    size = sum(ARRAYS[name].nbytes for name in names)
    return tuple(round((after[key] - before[key]) / size, 1) for key in ("bytes_sent", "peer_bytes"))


@pytest.mark.parametrize("names", [["large"], list(ARRAYS)[1:]], ids=["as a tree", "as a chain"])
def test_a_replicated_tensor_leaves_the_client_once_and_enters_each_host_once(cluster, path, names):
    sent, forwarded = replicate(cluster, path, cluster.devices, names)
    assert 1 <= sent <= 1.1 and forwarded == 2


def test_a_second_load_moves_no_weights_not_even_between_hosts(daemons, path):
    for order, moved in ((1, (1, 1)), (1, (0, 0)), (-1, (0, 0))):
        with tgd.connect(*(daemon.invited for daemon in daemons)) as cluster:
            assert replicate(cluster, path, cluster.devices[::order]) == moved


def test_hosts_that_cannot_reach_each_other_are_each_sent_their_replica(tmp_path, path):
    with socket.socket() as unused, contextlib.ExitStack() as stack:
        unused.bind(("127.0.0.1", 0))  # it never listens
        flags = "--cache-size", "0", "--advertise", f"127.0.0.1:{unused.getsockname()[1]}"
        pair = [stack.enter_context(secure(tmp_path / name, *flags)) for name in "ab"]
        with tgd.connect(*(daemon.invited for daemon in pair), timeout=2) as cluster:
            assert replicate(cluster, path, cluster.devices)[0] == 2
            cuts = cluster._pool.monitor._liveness._cuts
            assert replicate(cluster, path, cluster.devices)[0] == 2
            assert cluster._pool.monitor._liveness._cuts == cuts  # it has not waited for them again


def test_a_host_that_stalls_holds_up_no_other(daemons, tmp_path):
    arrays = {name: PICK.integers(0, 255, 20 << 20, np.uint8) for name in ("first", "second")}
    safetensors.numpy.save_file(arrays, path := tmp_path / "two.safetensors")
    with tgd.connect(*(daemon.invited for daemon in daemons), timeout=60) as cluster:
        stalled, other = cluster.devices
        tensors = [tensor.to(device) for tensor, device in zip(tgd.load(path).values(), cluster.devices)]
        engines, sent = family(daemons[0].process.pid), dict.fromkeys(cluster.devices, 0)

        def on_sent(device, size):
            sent[device] += size
            assert device is other or sent[other] == 20 << 20
            if sent[other] == 20 << 20:
                tell(signal.SIGCONT)

        def tell(number):
            for engine in engines:
                engine.send_signal(number)

        tell(signal.SIGSTOP)
        try:
            eventually(lambda: all(engine.status() == "stopped" for engine in engines))
            send_unsent([tensor._node for tensor in tensors], on_sent)
        finally:
            tell(signal.SIGCONT)
        assert sent[stalled] == 20 << 20
        assert all(np.array_equal(tensor.numpy(), array) for tensor, array in zip(tensors, arrays.values()))


def test_many_small_tensors_take_no_round_trip_each(daemons, tmp_path, monkeypatch):
    """All are asked for before the first answer is needed."""
    arrays = {f"{number}": PICK.standard_normal(2000, np.float32) for number in range(50)}
    safetensors.numpy.save_file(arrays, path := tmp_path / "many.safetensors")
    with tgd.connect(daemons[1].invited, timeout=60) as cluster:
        tensors, engines, wait, asked = tgd.load(path), family(daemons[1].process.pid), cluster._pool.wait_for_any, []

        def resume_and_wait(*arguments):
            asked.append(cluster._pool.traffic.messages_sent)
            for engine in engines:
                engine.resume()
            wait(*arguments)

        monkeypatch.setattr(cluster._pool, "wait_for_any", resume_and_wait)
        for engine in engines:
            engine.suspend()
        tgd.Tensor.realize(*tensors.values())
        assert asked[0] >= len(arrays)
        assert all(np.array_equal(tensors[name].numpy(), array) for name, array in arrays.items())


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_a_models_progress_runs_from_nothing_to_each_devices_total(hosts, split):
    seen = {}

    def progress(device, sent, total):
        seen.setdefault(device, []).append((sent, total))

    tgd.models.load(FIXTURES / "qwen2.gguf", hosts[:2], split=split, progress=progress)
    assert seen.keys() == set(hosts[:2])
    for reports in seen.values():
        total = reports[0][1]
        assert reports == sorted(reports) and (reports[0], reports[-1]) == ((0, total), (total, total))


def test_a_host_that_dies_during_a_load_is_named(tmp_path, path):
    with secure(tmp_path) as daemon, tgd.connect(daemon.invited, timeout=2) as cluster:
        tensors = tgd.load(path, cluster.devices[0])
        daemon.process.kill()
        daemon.process.wait()
        with pytest.raises(tgd.HostLost, match=str(daemon.address.port)):
            tgd.Tensor.realize(*tensors.values())
