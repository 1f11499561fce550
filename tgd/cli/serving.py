"""Starts the service that `tgd chat` and `tgd api` talk to."""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING

from tgd.cli.clusters import open_cluster, reopen_cluster
from tgd.cli.model_options import device_name, tell_of_unused_hosts
from tgd.cli.progress import Bars

if TYPE_CHECKING:
    from tgd.client.cluster import Cluster, Device
    from tgd.models.loading import Loader
    from tgd.models.serving.deployment import Limits
    from tgd.models.serving.service import Service


def start_service(
    loader: Loader, limits: Limits, no_generation_config: bool, hosts: str | None, local: int | None, timeout: float
) -> Service:
    """A terminal shows the progress of each wait."""
    from tgd.client.cluster import Cluster
    from tgd.models.serving.service import Service

    def connect() -> Cluster:
        bars.report("reaching the hosts")
        tell_of_unused_hosts(cluster := open_cluster(hosts, local, timeout))
        return cluster

    def progress(device: Device, sent: int, total: int) -> None:
        bars.report_bytes(f"sending weights to {device_name(Cluster.of(device), device)}", sent, total, row=device)

    logging.basicConfig(format="tgd: %(message)s")
    limits.check(loader.config.context)
    loader.source.download()
    with Bars() as bars:
        reconnect = partial(reopen_cluster, hosts, local, timeout)
        return Service(loader, limits, connect, reconnect, {} if no_generation_config else None, progress, bars.report)
