"""A tgd cluster on the nodes of a Ray cluster. It needs the extra `ray`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError:
    raise ModuleNotFoundError("tgd.ray needs tgd's extra `ray`: pip install ray") from None

from tgd.client.cluster import Cluster
from tgd.client.cluster.connecting import LEASE, TIMEOUT, check_seconds
from tgd.client.cluster.daemons import Daemon
from tgd.client.cluster.hosts import Host, join_token
from tgd.runtime import settings
from tgd.runtime.address import Address
from tgd.runtime.errors import DeviceError, HostLost
from tgd.runtime.files.atomic import make_private
from tgd.runtime.keys.invitations import Invitations

__all__ = ["cluster"]


def cluster(
    *,
    gpus: int | None = None,
    options: Sequence[str] = (),
    wait: float = 120.0,
    timeout: float = TIMEOUT,
    lease: float = LEASE,
) -> Cluster:
    """Starts a daemon on each node, and connects to them. They end with the cluster, or with this program.

    Each holds `gpus` of its node's GPUs, by default all. Nodes without enough are left out, unless no node has a GPU
    or `gpus` is 0: then the CPUs serve. `options` go to `tgd serve`. `wait` is how long Ray may take to grant it all.
    """
    check_seconds(wait=wait, timeout=timeout, lease=lease)
    if isinstance(options, str):
        raise TypeError("options is a list, as in ['--memory-limit', '8G']")
    if not ray.is_initialized():
        ray.init()
    actors = [
        ray.remote(_Node)
        .options(num_cpus=0, num_gpus=count, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
        .remote()
        for node, count in _plan(gpus).items()
    ]

    def stop() -> None:
        if ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get([actor.stop.remote() for actor in actors], timeout=10)
            for actor in actors:
                ray.kill(actor)

    try:
        addresses = ray.get([actor.start.remote(list(options)) for actor in actors], timeout=wait)
        return Cluster([Host.parse(address) for address in addresses], timeout, lease, stop)
    except BaseException as error:
        stop()
        if isinstance(error, ray.exceptions.GetTimeoutError):
            raise HostLost(f"Ray did not grant every node's daemon in {wait:g} s: do others hold the GPUs?") from None
        if isinstance(error, ray.exceptions.RayTaskError):
            raise DeviceError(f"on a node of Ray's, {error.cause}") from None
        if isinstance(error, ray.exceptions.RayError):
            raise HostLost(f"Ray lost a node's daemon: {error}") from None
        raise


def _plan(gpus: int | None) -> dict[str, int]:
    """How many GPUs to ask of each node, by its id."""
    nodes: list[dict[str, Any]] = ray.nodes()
    counts = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"]}
    if gpus == 0 or (gpus is None and not any(counts.values())):
        return dict.fromkeys(counts, 0)
    if not (plan := {node: gpus or count for node, count in counts.items() if 0 < (gpus or 1) <= count}):
        raise ValueError(f"no node of this Ray cluster has {gpus} GPUs; the most is {max(counts.values())}")
    return plan


class _Node:
    """An actor. Ray shows it only the GPUs that it holds, and so does the daemon's driver."""

    def __init__(self) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="tgd-ray-")
        self._daemon: Daemon | None = None

    def start(self, options: list[str]) -> str:
        # Keys of its own, so that it admits this one client. The weight cache is the node's, and outlives it.
        home = Path(self._home.name)
        make_private(settings.cache())
        (home / "cache").symlink_to(settings.cache())
        token = Invitations(home).invite("ray")
        flags = ["--listen", Address(ray.util.get_node_ip_address(), 0).endpoint]
        flags += ["--devices", "gpu" if ray.get_gpu_ids() else "cpu"]
        self._daemon = Daemon([*flags, *options], os.environ | {"TGD_HOME": str(home)})
        return join_token(self._daemon.address(), token)

    def stop(self) -> None:
        if self._daemon:
            self._daemon.terminate()
            self._daemon.wait()
        self._home.cleanup()
