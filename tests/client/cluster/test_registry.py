"""Each thread and task has its own default cluster, and one that has opened none uses the program's."""

import asyncio
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemons import python, serving

import tgd
from tgd import Tensor
from tgd.client.cluster import Cluster, default_device


@pytest.fixture(scope="module")
def address():
    with serving() as (_, address):
        yield address


def default():
    return Cluster.of(default_device())


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_worker_that_opened_none_follows_the_main_thread(cluster, address):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(default).result() is cluster
        with tgd.connect(address) as inner:
            assert pool.submit(default).result() is inner
        assert pool.submit(default).result() is cluster


def test_two_threads_with_a_cluster_each_do_not_meet(cluster, address, tmp_path):
    together, ones = threading.Barrier(3, timeout=60), tgd.jit(lambda: Tensor([1]) + 1)

    def work(calls):
        with tgd.connect(address) as own:
            together.wait()
            with tgd.profile(path := tmp_path / f"{calls}.json", summary=False):
                together.wait()
                results = [ones() for _ in range(calls)]
                together.wait()
            assert {result.device for result in results} == {own.devices[0]}
            assert pickle.loads(pickle.dumps(own.devices[0])) is own.devices[0]
        assert default() is cluster
        return sum(kernel["calls"] for kernel in json.loads(path.read_text())["tgd"]["summary"]["kernels"])

    with ThreadPoolExecutor(2) as pool:
        counts = pool.map(work, [2, 5])
        together.wait()
        defaults = default(), in_a_thread(default)
        together.wait(), together.wait()
        assert list(counts) == [2, 5]
    assert defaults == (cluster, cluster)


def test_each_task_keeps_its_own_cluster_and_hands_it_on(cluster, address):
    async def own(together):
        with tgd.connect(address) as opened:
            await together.wait()
            seen = [default(), await asyncio.to_thread(default)]
            await together.wait()
            return seen == [opened, opened]

    async def none(together):
        await together.wait()
        seen = default()
        await together.wait()
        return seen is cluster

    async def main():
        together = asyncio.Barrier(3)
        return await asyncio.gather(own(together), own(together), none(together))

    assert asyncio.run(main()) == [True] * 3


def test_a_cluster_from_another_thread_is_the_default_within_its_block(cluster, address):
    opened = in_a_thread(lambda: tgd.connect(address))
    assert default() is cluster
    with opened:
        assert default() is opened
    assert default() is cluster


NONE_ON_THE_MAIN_THREAD = """
import sys, tgd
from concurrent.futures import ThreadPoolExecutor
from tgd.client.cluster import default_device
one, other = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
first, second = (pool.submit(tgd.connect, sys.argv[1]).result() for pool in (one, other))
print(default_device() in first.devices, other.submit(default_device).result() in second.devices)
first.close(), second.close()
started = one.submit(default_device).result()
print(default_device() is started)
with tgd.connect(sys.argv[1]) as third:
    print(one.submit(default_device).result() in third.devices)
"""


def test_a_program_whose_clusters_are_all_opened_by_workers(address):
    output = python(NONE_ON_THE_MAIN_THREAD, address, TGD_HOSTS=address).communicate()[0]
    assert output.split() == ["True"] * 4
