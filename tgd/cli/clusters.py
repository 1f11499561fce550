"""The options that pick a cluster, for each command that needs one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

from tgd.runtime import settings

if TYPE_CHECKING:
    from tgd.client.cluster import Cluster

Hosts = Annotated[str | None, Option(metavar="A,B", help="Running daemons. Default: $TGD_HOSTS, or a private one.")]
Local = Annotated[int | None, Option(metavar="N", min=1, max=64, help="Start N daemons here, with a CPU device each.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="How long a host may be silent before it counts as lost.")]


def open_cluster(hosts: str | None, local: int | None, timeout: float) -> Cluster:
    from tgd.client import cluster

    if hosts is not None and local:
        raise ValueError("give --hosts or --local, not both")
    if local:
        return cluster.local(local, timeout=timeout)
    if addresses := settings.hosts() if hosts is None else settings.split_hosts(hosts) or [hosts]:
        return cluster.connect(*addresses, timeout=timeout)
    return cluster.Cluster.of(cluster.default_device())
