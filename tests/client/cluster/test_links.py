"""Links are measured once, along few pairs, and are then known without asking a host."""

import itertools
import time

import pytest
from support.daemons import serving
from support.proxy import Proxy

import tgd
from tgd.client.cluster import links
from tgd.client.cluster.links import Link, known_link, measure_link, measure_links
from tgd.runtime.address import Address


@pytest.fixture(autouse=True)
def nothing_known(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    cluster._caches.pop(links._Links, None)
    yield
    cluster._caches.pop(links._Links, None)


def test_a_link_is_measured_once_and_kept_for_a_day(cluster, hosts, monkeypatch):
    a, b, c = hosts
    assert known_link(a, b) is None
    link, before = measure_link(a, b), cluster.stats()
    assert link.delay > 0 and link.rate > 0
    assert measure_link(b, a) == known_link(b, a) == known_link(cluster.devices[1], b) == link
    assert known_link(a, c) is None and known_link(a, cluster.devices[1]) is None
    del cluster._caches[links._Links]  # as in a new program
    assert measure_link(a, b) == link
    assert cluster.stats()["peer_bytes"] == before["peer_bytes"] > 0
    assert measure_link(a, b, again=True) != link

    del cluster._caches[links._Links]
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert known_link(a, b) is None


def test_pairs_that_are_not_measured_follow_from_the_others(cluster, hosts, monkeypatch):
    a, b, c = hosts
    truth = {(a, b): Link(1e-4, 1e9), (b, c): Link(5e-3, 1e7)}
    monkeypatch.setattr(links, "_measure", lambda *pair: truth[pair])
    measure_link(a, b), measure_link(b, c)
    assert known_link(c, a) == Link(5e-3, 1e7)


def test_the_measurements_grow_with_the_hosts_and_not_their_pairs(monkeypatch):
    class Host:
        def __init__(self, number):
            self.host, self.rack, self._cluster = f"host{number}", number // 8, racks

    def between(a, b):
        return Link(1e-5, 1e10) if a.rack == b.rack else Link(1e-3, 1e8)

    racks, measured = type("Racks", (), {"_caches": {}}), []
    racks.devices = [Host(number) for number in range(32)]
    monkeypatch.setattr(links, "host_key", lambda device: device.host)
    monkeypatch.setattr(links, "_measure", lambda a, b: measured.append((a, b)) or between(a, b))
    measure_links(racks.devices)
    assert len(measured) <= 2 * 32
    assert all(known_link(a, b) == between(a, b) for a, b in itertools.permutations(racks.devices, 2))


@pytest.mark.slow
def test_a_throttled_link_is_measured_as_no_faster_than_it_is():
    with (
        serving() as (_, first),
        serving() as (_, second),
        Proxy(Address.parse(first), engines=2) as near,
        Proxy(Address.parse(second), "127.0.0.3", engines=2) as far,
        tgd.connect(str(near.address), str(far.address)) as cluster,
    ):
        near.rate = far.rate = 5e6
        assert measure_link(*cluster.devices).rate < 6e6
