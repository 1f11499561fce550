"""The schedule layer: devices, buffers, programs and graphs on a set of daemons. It knows no compiler."""

import tgd.client.cluster.pickling  # noqa: F401
from tgd.client.cluster.core import Cluster
from tgd.client.cluster.device import Device
from tgd.client.cluster.graph import Graph
from tgd.client.cluster.opening import connect, default_device, local

__all__ = ["Cluster", "Device", "Graph", "connect", "default_device", "local"]
