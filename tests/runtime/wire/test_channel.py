"""Connections that are cut, slow, or have only one port to go through."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.daemons import secure
from support.proxy import Proxy

import tgd
from tgd import ExecItem, Tensor
from tgd.runtime.address import Address

# Each run changes the state in a way that no other order or number of runs would.
STIR = "__kernel void stir(__global uint *x, uint n) { x[get_global_id(0)] = x[get_global_id(0)] * 31 + n; }"


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    """Clients are to come by way of 127.0.0.2, and hosts by way of 127.0.0.3."""
    flags = ("--advertise", "127.0.0.3")
    with secure(tmp_path_factory.mktemp("a"), *flags) as a, secure(tmp_path_factory.mktemp("b"), *flags) as b:
        yield a, b


@contextlib.contextmanager
def connected(daemons, engines=8, timeout=20):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Proxy(d.address, "127.0.0.2", engines)) for d in daemons]
        hosts = [stack.enter_context(Proxy(d.address, "127.0.0.3", engines)) for d in daemons]
        addresses = [daemon.by(proxy.address) for daemon, proxy in zip(daemons, clients)]
        yield stack.enter_context(tgd.connect(*addresses, timeout=timeout)), {"client": clients, "hosts": hosts}


@contextlib.contextmanager
def all_cut(proxies, how):
    with contextlib.ExitStack() as stack:
        for proxy in proxies:
            stack.enter_context(proxy.cut(how))
        yield


def stir_rounds(cluster):
    """Sends small and large data up, back and forth, and down. Each round checks all that went before."""
    programs = [device.compile(STIR) for device in cluster.devices]
    for number in itertools.count():
        expected = np.random.default_rng(number).integers(0, 1 << 32, (64, 700_000)[number % 2], np.uint32)
        buffers = [device.alloc(expected.nbytes) for device in cluster.devices]
        buffers[0].write(expected)
        for step in range(6):
            here, there = buffers[step % 2], buffers[1 - step % 2]
            stir = ExecItem.kernel(programs[step % 2], "stir", [here, np.uint32(step)], global_size=expected.shape)
            cluster.run([stir, ExecItem.copy(there, here)])
            expected = expected * 31 + step
        assert buffers[0].read() == expected.tobytes()
        yield


@pytest.mark.parametrize(
    ("where", "how", "engines"),
    [
        ("client", "reset", 8),
        pytest.param("client", "black hole", 8, marks=pytest.mark.slow),
        pytest.param("hosts", "reset", 8, marks=pytest.mark.slow),
        ("hosts", "black hole", 8),
        ("client", "black hole", 0),
        ("hosts", "reset", 0),
    ],
)
def test_nothing_is_lost_or_run_twice_across_cuts(daemons, where, how, engines):
    with connected(daemons, engines) as (cluster, proxies):
        rounds, done, pick = stir_rounds(cluster), [0], random.Random(0)
        next(rounds)
        assert cluster.devices[0]._connection.channel.is_relayed == (not engines)

        def cut_thrice():
            for _ in range(3):
                before = done[0]
                while done[0] == before:
                    time.sleep(pick.uniform(0, 0.05))
                with all_cut(proxies[where], how):
                    time.sleep(pick.uniform(0, 0.4))

        (cutter := threading.Thread(target=cut_thrice, daemon=True)).start()
        while cutter.is_alive():
            next(rounds)
            done[0] += 1
        next(rounds)
        assert cluster.stats()["kernels"] == 6 * (done[0] + 2)


def test_a_cut_of_most_of_the_timeout_resumes_and_a_longer_one_does_not(daemons):
    with connected(daemons, timeout=4) as (cluster, proxies):
        a, b = cluster.devices
        x = Tensor([1, 2], a).to(b).realize()
        cluster.synchronize()
        with all_cut(proxies["client"] + proxies["hosts"], "black hole"):
            y = x.to(a).realize()
            time.sleep(3)
        assert y.tolist() == [1, 2]
        with all_cut(proxies["client"][:1], "black hole"), pytest.raises(tgd.HostLost, match="not answered for 4 s"):
            y.tolist()
        assert x.tolist() == [1, 2]


def test_hosts_that_lost_each_other_fail_only_their_transfers_and_meet_again(daemons):
    with connected(daemons, timeout=2) as (cluster, proxies):
        a, b = cluster.devices
        x = Tensor([1, 2], a)
        assert x.to(b).tolist() == [1, 2]
        with all_cut(proxies["hosts"], "reset"), pytest.raises(tgd.HostLost, match="cannot reach each other"):
            x.to(b).tolist()
        assert x.to(b).tolist() == [1, 2]


def test_a_link_on_which_a_frame_takes_seconds_is_not_taken_for_a_cut(daemons):
    with connected(daemons[:1], timeout=4) as (cluster, proxies):
        data = np.random.default_rng(0).bytes(1 << 20)
        buffer = cluster.devices[0].alloc(len(data))
        buffer.view(0, 1).read()
        proxies["client"][0].rate, proxies["client"][0].overheard = 400_000, bytearray()
        buffer.write(data)
        assert buffer.read() == data
        assert len(proxies["client"][0].overheard) < 3 * len(data)


def test_one_forwarded_port_under_another_number_is_enough(daemons):
    with (
        Proxy(daemons[0].address, "127.0.0.1", port=0) as tunnel,
        Proxy(daemons[0].address, "127.0.0.3"),  # and the other host can reach only this one, by this one port
        tgd.connect(daemons[0].by(Address("localhost", tunnel.address.port)), daemons[1].invited) as cluster,
    ):
        rounds = stir_rounds(cluster)
        next(rounds), next(rounds)
        assert [device._connection.channel.is_relayed for device in cluster.devices] == [True, False]


def test_a_tunnel_whose_daemon_comes_up_late_is_not_taken_for_a_wrong_key(daemons):
    with Proxy(daemons[0].address) as tunnel, ThreadPoolExecutor(1) as pool:
        with tunnel.cut("reset"):
            connecting = pool.submit(tgd.connect, daemons[0].by(tunnel.address), timeout=30)
            time.sleep(1)
        with connecting.result():
            assert Tensor([1]).tolist() == [1]
