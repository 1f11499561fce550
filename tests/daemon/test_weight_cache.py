"""The weight cache."""

import fcntl
import subprocess
import time

import numpy as np
import pytest
from blake3 import blake3
from safetensors.numpy import save_file
from support.daemons import secure

import tgd
from tgd.client.cluster.hosts import join_token
from tgd.daemon.weight_cache import WeightCache

MIB = 1 << 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pick = np.random.default_rng(0)
    shapes = {"large": (3000, 1000), "middle": (100, 1000), "small": (2000,), "tiny": (3,)}
    arrays = {name: pick.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(arrays, path := tmp_path_factory.mktemp("model") / "weights.safetensors")
    return path, arrays


def share_sent(address, model):
    path, arrays = model
    with tgd.connect(address) as cluster:
        tensors = tgd.load(path)
        tgd.Tensor.realize(*tensors.values())
        sent = cluster.stats()["bytes_sent"]
        assert all(np.array_equal(tensors[name].numpy(), array) for name, array in arrays.items())
    return sent / sum(array.nbytes for array in arrays.values())


def pieces(folder):
    return sorted(folder.glob("**/for-*/*"))


def test_a_second_load_sends_next_to_nothing_even_after_damage_or_a_restart(tmp_path, model):
    with secure(tmp_path) as daemon:
        assert share_sent(daemon.invited, model) > 1
        assert share_sent(daemon.invited, model) < 0.01
        assert daemon.status().cache_used == sum(path.stat().st_size for path in pieces(tmp_path))
        flipped, short, absent = [path for path in pieces(tmp_path) if path.stat().st_size == MIB][:3]
        flipped.write_bytes(flipped.read_bytes()[::-1])
        short.write_bytes(short.read_bytes()[:-1])
        absent.unlink()
        assert share_sent(daemon.invited, model) == pytest.approx(3 * MIB / model[0].stat().st_size, abs=0.01)
        assert share_sent(join_token(daemon.address, daemon.invitations.invite("other")), model) > 1
    with secure(tmp_path) as daemon:
        assert share_sent(daemon.invited, model) < 0.01


def test_a_full_disk_costs_only_an_upload(tmp_path, model):
    (disk := tmp_path / "cache").mkdir()
    if subprocess.run(["sh", "-c", 'mount -t tmpfs -o size=5m tgd-test "$0"', disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        with secure(tmp_path) as daemon:
            assert share_sent(daemon.invited, model) > 1
            assert 0.5 < share_sent(daemon.invited, model) < 0.8
            assert f"cannot write to {disk / 'weights-1'}: No space left" in daemon.log()
            assert all(path.name == blake3(path.read_bytes()).hexdigest() for path in pieces(disk))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_it_keeps_within_its_limit_and_drops_what_was_used_longest_ago(tmp_path):
    blocks = [bytes([number]) * 100 for number in range(12)]

    def session():
        return WeightCache(tmp_path, 800, "ada")

    def held():
        names = {path.name for path in pieces(tmp_path)}
        return [number for number, block in enumerate(blocks) if blake3(block).hexdigest() in names]

    first = session()
    for block in blocks:
        first.put(memoryview(block))
    assert held() == list(range(8))  # a model that is too large does not push out its own start
    assert session().get(blake3(blocks[0]).digest(), 100) == blocks[0]
    session().put(memoryview(blocks[9]))
    assert held() == [0, 3, 4, 5, 6, 7, 9]
    (tmp_path / "weights-1" / "total").write_text("nonsense, and longer than any number that is written here")
    session().put(memoryview(blocks[10]))
    assert session().used() == 100 * len(held()) == 800


def test_a_folder_that_cannot_be_written_is_named_once(tmp_path, caplog):
    (tmp_path / "weights-1").touch()
    cache = WeightCache(tmp_path, 800)
    for data in (b"one", b"two"):
        cache.put(memoryview(data))
    assert caplog.messages == [f"cannot write to {tmp_path / 'weights-1'}: Not a directory. Weights will be sent again"]


def test_a_later_load_of_one_session_makes_room(tmp_path):
    cache = WeightCache(tmp_path, 100, pause=0.2)
    cache.put(memoryview(b"a" * 100))
    time.sleep(0.3)
    cache.put(memoryview(b"b" * 100))
    assert [path.read_bytes() for path in pieces(tmp_path)] == [b"b" * 100]


def test_a_frozen_engine_holds_up_nobody_elses_load(tmp_path):
    cache = WeightCache(tmp_path, 800)
    cache.put(memoryview(b"one"))
    with (tmp_path / "weights-1" / "total").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cache.put(memoryview(b"two"))
    assert len(pieces(tmp_path)) == 1
