"""The options that pick a cluster, for each command that needs one."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import tgd
from tgd.cli.progress import Bars
from tgd.runtime import settings
from tgd.runtime.address import Address

if TYPE_CHECKING:
    from tgd.client.cluster import Cluster

_STARTING = "starting daemons on this machine"
_ROLL_CALL = 2.0  # seconds that a host has to answer in, when the others would do


def _in_a_folder(path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    return path


Hosts = Annotated[str | None, Option(metavar="A,B", help="Running daemons. Default: $TGD_HOSTS, or a private one.")]
KnownHosts = Annotated[
    str | None,
    Option(metavar="A,B", help="Running daemons. Default: $TGD_HOSTS, or else all aliases and the user's own."),
]
Profile = Annotated[
    Path | None,
    Option(metavar="FILE", dir_okay=False, callback=_in_a_folder, help="Write a trace, for `tgd viz` or Perfetto."),
]
Local = Annotated[int | None, Option(metavar="N", min=1, max=64, help="Start N daemons here, with a CPU device each.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="How long a host may be silent before it counts as lost.")]


def open_cluster(hosts: str | None, local: int | None, timeout: float) -> Cluster:
    from tgd.client import cluster
    from tgd.client.cluster.connecting import default_cluster

    addresses = _named(hosts, local)
    if local:
        return cluster.local(local, timeout=timeout)
    if addresses:
        return cluster.connect(*addresses, timeout=timeout)
    return default_cluster(timeout)


def reopen_cluster(hosts: str | None, local: int | None, timeout: float) -> Cluster:
    """Of those named hosts that answer. Private daemons are started anew."""
    from tgd.client import cluster
    from tgd.client.cluster.hosts import Host
    from tgd.client.cluster.status import fetch_status

    if local or not (named := _named(hosts, local)):
        return open_cluster(hosts, local, timeout)
    answers = fetch_status(list(map(Host.parse, named)), min(timeout, _ROLL_CALL))
    if isinstance(answers[0], Exception) and all(isinstance(answer, Exception) for answer in answers):
        raise answers[0]
    living = (name for name, answer in zip(named, answers) if not isinstance(answer, Exception))
    return cluster.connect(*living, timeout=timeout)


def open_cluster_with_progress(hosts: str | None, local: int | None, timeout: float) -> Cluster:
    """On a terminal, a progress bar shows the wait."""
    with Bars() as bars:
        bars.report("connecting to the hosts" if _named(hosts, local) and not local else _STARTING)
        return open_cluster(hosts, local, timeout)


@contextlib.contextmanager
def opening(hosts: str | None, local: int | None, timeout: float) -> Iterator[Callable[[], Cluster]]:
    """Gives a function for the cluster, which ends with the block. Private daemons start meanwhile."""
    from concurrent.futures import ThreadPoolExecutor

    importlib.import_module("tgd.client.cluster")  # so that two threads never import it at once
    with contextlib.ExitStack() as stack:
        if _named(hosts, local) and not local:
            yield lambda: stack.enter_context(open_cluster(hosts, local, timeout))
        else:
            future = stack.enter_context(ThreadPoolExecutor(1)).submit(open_cluster, hosts, local, timeout)
            stack.callback(lambda: None if future.exception() else future.result().close())
            yield lambda: stack.enter_context(future.result())


@contextlib.contextmanager
def known_hosts(hosts: str | None, local: int | None) -> Iterator[list[str]]:
    """The daemons to look at, with no session on any."""
    from tgd.client.cluster.daemons import PrivateDaemons
    from tgd.client.cluster.hosts import aliases

    addresses, own = _named(hosts, local), settings.own_daemon()
    if not local:
        yield addresses or aliases() + [str(own)] * os.path.exists(own.location) + _running_here()
        return
    with Bars() as bars:
        bars.report(_STARTING)
        daemons = PrivateDaemons(local, 1)
    try:
        yield list(map(str, daemons.addresses))
    finally:
        daemons.stop()


def profiled(path: Path | None) -> contextlib.AbstractContextManager[None]:
    return tgd.profile(path) if path else contextlib.nullcontext()


def _running_here() -> list[str]:
    """The user's own daemons on TCP, which admit their host's key."""
    from tgd.client.cluster.hosts import join_token
    from tgd.daemon import running
    from tgd.runtime.keys.invitations import Invitations

    keys = Invitations(settings.home())
    return [join_token(Address.parse(daemon.local), keys.own_token()) for daemon in running.find()]


def _named(hosts: str | None, local: int | None) -> list[str]:
    if hosts is not None and local:
        raise ValueError("give --hosts or --local, not both")
    return settings.hosts() if hosts is None else settings.split_hosts(hosts) or [hosts]
