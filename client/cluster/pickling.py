"""A device is pickled as its name and its place in its cluster, since the connection to it cannot travel."""

from __future__ import annotations

import copyreg
from typing import Any

from tgd.client.cluster.cluster import OPEN, Cluster
from tgd.client.cluster.connecting import default_device
from tgd.client.cluster.device import Device


def find_device(name: str, position: int) -> Device:
    """The one of that name in an open cluster, or else the one at that position in the default cluster."""
    devices = [device for cluster in tuple(OPEN)[::-1] for device in cluster.devices if repr(device) == name]
    return devices[0] if devices else (others := Cluster.of(default_device()).devices)[position % len(others)]


def _reduce(device: Device) -> tuple[Any, ...]:
    return find_device, (repr(device), Cluster.of(device).devices.index(device))


copyreg.pickle(Device, _reduce)
