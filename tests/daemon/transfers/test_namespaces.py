"""A client and two hosts, each in a network namespace. The hosts have a slow link of their own."""

import contextlib
import os
import subprocess
import sys

import pytest
from support.daemons import serving

CLIENT = """
import sys, numpy as np, tgd
with tgd.connect(*sys.argv[1:], timeout=2) as cluster:
    arrays = np.random.default_rng(0).integers(0, 99, (2, 4 << 20), np.int32)
    try:
        totals = tgd.all_reduce([tgd.Tensor(array, device) for array, device in zip(arrays, cluster.devices)])
        print(all(np.array_equal(total.numpy(), arrays.sum(0)) for total in totals))
    except tgd.HostLost as error:
        print(error)
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


@pytest.fixture(scope="module")
def spaces():
    names = {role: f"tgd-{os.getpid()}-{role}" for role in ("client", "a", "b")}
    with contextlib.ExitStack() as stack:
        try:
            for name in names.values():
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            for net, pair in enumerate([("client", "a"), ("client", "b"), ("a", "b")], 1):
                ends = [names[role] for role in pair]
                ip(f"-n {ends[0]} link add link{net} type veth peer name link{net} netns {ends[1]}")
                for host, name in enumerate(ends, 1):
                    ip(f"-n {name} address add 10.99.{net}.{host}/24 dev link{net}")
                    ip(f"-n {name} link set link{net} up")
            for role in "ab":
                ip(f"netns exec {names[role]} tc qdisc add dev link3 root tbf rate 1gbit burst 1mb latency 50ms")
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need iproute2 and root: {getattr(error, 'stderr', error)}")
        yield {role: ["ip", "netns", "exec", name] for role, name in names.items()}


def all_reduce(spaces, *options):
    listen = ("--listen", "0.0.0.0:7470", "--insecure", "--cpu-devices", "1")
    with serving(*listen, *options, prefix=spaces["a"]), serving(*listen, prefix=spaces["b"]):
        return subprocess.check_output(
            [*spaces["client"], sys.executable, "-c", CLIENT, "10.99.1.2", "10.99.2.2"], text=True
        )


def test_hosts_that_cannot_reach_each_other_are_both_named(spaces):
    error = all_reduce(spaces)
    assert all(words in error for words in ("10.99.1.2:7470", "10.99.2.2:7470", "cannot reach", "--advertise"))


def test_one_advertised_address_mends_that(spaces):
    assert all_reduce(spaces, "--advertise", "10.99.3.1") == "True\n"
