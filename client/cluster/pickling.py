"""A device is pickled as its name and its place in its cluster, since the connection to it cannot travel."""

from __future__ import annotations

import copyreg
from typing import Any

from tgd.client.cluster.cluster import Cluster
from tgd.client.cluster.connecting import default_device
from tgd.client.cluster.device import Device
from tgd.client.cluster.registry import registry


def find_device(name: str, position: int) -> Device:
    """The one of that name in an open cluster, or else the one at that position in the default cluster."""
    clusters = reversed(registry.all() + registry.visible())  # two threads may have connected to the same host
    devices = [device for cluster in clusters for device in cluster.devices if repr(device) == name]
    return devices[0] if devices else (others := Cluster.of(default_device()).devices)[position % len(others)]


def _reduce(device: Device) -> tuple[Any, ...]:
    return find_device, (repr(device), Cluster.of(device).devices.index(device))


copyreg.pickle(Device, _reduce)
