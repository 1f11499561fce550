"""The ways to get a cluster: connect to daemons, start some, or leave it to the default."""

from __future__ import annotations

import numbers

from tgd.client.cluster.cluster import Cluster
from tgd.client.cluster.daemons import LEASE as PRIVATE_LEASE
from tgd.client.cluster.daemons import PrivateDaemons
from tgd.client.cluster.device import Device
from tgd.client.cluster.hosts import Host
from tgd.client.cluster.registry import registry
from tgd.runtime import settings
from tgd.runtime.address import Address
from tgd.runtime.wire.base import MAX_SECONDS

TIMEOUT = 10.0
LEASE = 30.0


def connect(*hosts: str, timeout: float = TIMEOUT, lease: float = LEASE) -> Cluster:
    """Connects to daemons that `tgd serve` has started, and returns them as the new default cluster.

    Each host is an address such as `"gpu1:7470"`, an invitation from `tgd invite`, or an alias from `tgd add`. A
    suffix such as `#0,2` picks some of its devices. A host that does not answer raises `HostLost`, and one that does
    not admit this client `AuthError`.

    `timeout` is how many seconds a host may stay silent before it counts as lost. It does not bound a kernel's
    run time. `lease` is how many seconds a daemon keeps this client's tensors while the client is silent.
    """
    if not hosts:
        raise ValueError("connect needs the address of at least one daemon")
    check_seconds(timeout=timeout, lease=lease)
    wanted: dict[Address, Host] = {}
    for host in map(Host.parse, hosts):
        if wanted.setdefault(host.address, host) is not host:
            raise ValueError(f"{host.address} is given twice; to pick several of its devices, write {host.name}#0,1")
    return Cluster(list(wanted.values()), timeout, lease)


def local(hosts: int = 1, devices: int = 1, *, timeout: float = TIMEOUT, backend: str | None = None) -> Cluster:
    """Starts `hosts` daemons on this machine, with `devices` CPU devices each, as the new default cluster.

    The daemons end when the cluster is closed, or this process ends. `timeout` is as for `connect`.
    `backend` is "auto", "cpu" or "opencl", or "cuda" for shares of the first card. By default it is $TGD_BACKEND.
    """
    if hosts < 1 or devices < 1:
        raise ValueError(f"a local cluster needs at least one host and one device, not {hosts} and {devices}")
    check_seconds(timeout=timeout)
    return _private(hosts, devices, timeout, backend)


def default_device() -> Device:
    """The first device of the default cluster. With none open, it connects to $TGD_HOSTS or starts a private daemon."""
    return default_cluster().devices[0]


def default_cluster(timeout: float = TIMEOUT) -> Cluster:
    """The `timeout` is for one that has to be opened."""

    def open_one() -> Cluster:
        check_seconds(timeout=timeout)
        return connect(*hosts, timeout=timeout) if (hosts := settings.hosts()) else _private(1, 0, timeout)

    return registry.default_or(open_one)


def _private(count: int, cpu_devices: int, timeout: float, backend: str | None = None) -> Cluster:
    daemons = PrivateDaemons(count, cpu_devices, backend)
    try:
        return Cluster(
            [Host(str(address), address) for address in daemons.addresses], timeout, PRIVATE_LEASE, daemons.stop
        )
    except BaseException:
        daemons.stop()
        raise


def check_seconds(**durations: float) -> None:
    for name, seconds in durations.items():
        if not isinstance(seconds, numbers.Real):
            raise TypeError(f"{name} has to be a number of seconds, not {seconds!r}")
        if not 0 < seconds <= MAX_SECONDS:
            raise ValueError(f"{name} has to be a positive number of seconds, not {seconds}")
