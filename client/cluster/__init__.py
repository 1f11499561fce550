"""The schedule layer: devices, buffers, programs and graphs on a set of daemons. It knows no compiler."""

import tgd.client.cluster.pickling  # noqa: F401
from tgd.client.cluster.cluster import Cluster
from tgd.client.cluster.connecting import connect, default_device, local
from tgd.client.cluster.device import Device
from tgd.client.cluster.graph import Graph

__all__ = ["Cluster", "Device", "Graph", "connect", "default_device", "local"]
