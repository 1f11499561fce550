import multiprocessing
import os
import random

import pytest

from tgd.runtime.errors import CacheError
from tgd.runtime.files.disk_cache import DiskCache


def value_of(key):
    return random.Random(key).randbytes(20_000)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_damage_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path, 1 << 20)
    cache.put("other", b"other")
    [other] = files(tmp_path)
    cache.put("key", b"value")
    [path] = set(files(tmp_path)) - {other}
    whole = path.read_bytes()
    assert cache.get("key") == b"value" and cache.get("absent") is None
    for damaged in (b"", whole[:-1], whole + b"!", whole[:-1] + b"E", bytes(len(whole)), other.read_bytes()):
        path.write_bytes(damaged)
        assert cache.get("key") is None
    cache.put("key", b"value")
    assert cache.get("key") == b"value"


def test_it_stays_within_its_size_and_keeps_what_is_used(tmp_path):
    cache = DiskCache(tmp_path, 2 << 20)
    cache.put("used", b"often")
    for number in range(400):
        for path in files(tmp_path):  # file times are coarse
            os.utime(path, ns=(0, path.stat().st_mtime_ns - 10**9))
        assert cache.get("used") == b"often"
        cache.put(str(number), value_of(number))
    assert 1 << 20 < sum(path.stat().st_size for path in files(tmp_path)) <= 2 << 20
    assert cache.get("0") is None and cache.get("399") == value_of(399)


def churn(folder):
    cache, hits = DiskCache(folder, 1 << 20), 0
    for key in random.Random(os.getpid()).choices(range(80), k=600):
        found = cache.get(str(key))
        assert found in (None, value_of(key))
        hits += found is not None
        cache.put(str(key), value_of(key))
    assert hits


def test_processes_write_and_evict_at_once(tmp_path):
    writers = [multiprocessing.get_context("fork").Process(target=churn, args=[tmp_path]) for _ in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0, 0]


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (folder := tmp_path / "file").touch()
    assert DiskCache(folder, 1 << 20).get("key") is None
    with pytest.raises(CacheError, match=f"cannot write to {folder}"):
        DiskCache(folder, 1 << 20).put("key", b"value")
