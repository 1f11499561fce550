"""`tgd status` and `tgd top`."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Exit, Option

from tgd.cli.clusters import KnownHosts, Local, Timeout, known_hosts
from tgd.cli.progress import Bars
from tgd.runtime.address import Address
from tgd.runtime.errors import Error, FormatError

if TYPE_CHECKING:
    from tgd.cli.status_tables import Snapshot
    from tgd.client.cluster.hosts import Host
    from tgd.runtime.wire.admission import HostStatus


def status(
    hosts: KnownHosts = None,
    local: Local = None,
    timeout: Timeout = 3.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show hosts, devices, memory and clients. It fails if a host does not answer."""
    with _hosts(hosts, local) as asked:
        snapshot = _snapshot_with_progress(asked, timeout)
    answered = [(host, answer) for host, answer in snapshot if not isinstance(answer, Error)]
    if as_json:
        print(json.dumps({"version": 1, "hosts": [_as_json(*entry) for entry in snapshot]}, indent=2))
    elif answered:
        from rich.console import Console

        from tgd.cli.status_tables import render

        Console(width=None if sys.stdout.isatty() else 200).print(render(answered))
    for _, answer in snapshot:
        if isinstance(answer, Error):
            print(f"tgd: {answer}", file=sys.stderr)
    raise Exit(len(answered) < len(snapshot))


def top(
    hosts: KnownHosts = None,
    local: Local = None,
    timeout: Timeout = 2.0,
    interval: Annotated[float, Option(metavar="SECONDS", min=0.1, max=3600, help="Between updates.")] = 1.0,
) -> None:
    """Watch hosts and their clients, until Ctrl-C."""
    from rich.console import Console
    from rich.live import Live

    from tgd.cli.status_tables import render

    console = Console(width=None if sys.stdout.isatty() else 200)
    with contextlib.ExitStack() as stack:
        asked = stack.enter_context(_hosts(hosts, local))
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        now = _snapshot_with_progress(asked, timeout)
        live = (
            stack.enter_context(Live(console=console, auto_refresh=False, screen=True)) if console.is_terminal else None
        )
        before: Snapshot = []
        while True:
            frame = render(now, before)
            if live:
                live.update(frame, refresh=True)
            else:
                console.print(frame, "")
            time.sleep(interval)
            before, now = now, _snapshot(asked, timeout)


@contextlib.contextmanager
def _hosts(hosts: str | None, local: int | None) -> Iterator[list[tuple[Host, FormatError | None]]]:
    with known_hosts(hosts, local) as names:
        if not names:
            raise ValueError("no daemon is known here: pass --hosts, set $TGD_HOSTS, or keep one with `tgd add`")
        yield [_parse(name) for name in names]


def _parse(name: str) -> tuple[Host, FormatError | None]:
    from tgd.client.cluster.hosts import Host

    try:
        return Host.parse(name), None
    except FormatError as error:  # of this one alias
        return Host(name, Address(name, 0)), error


def _snapshot_with_progress(hosts: list[tuple[Host, FormatError | None]], timeout: float) -> Snapshot:
    with Bars() as bars:
        bars.report(f"asking the hosts, for up to {timeout:g} s")
        return _snapshot(hosts, timeout)


def _snapshot(hosts: list[tuple[Host, FormatError | None]], timeout: float) -> Snapshot:
    from tgd.client.cluster.connecting import check_seconds
    from tgd.client.cluster.status import fetch_status

    check_seconds(timeout=timeout)
    answers = iter(fetch_status([host for host, damage in hosts if not damage], timeout))
    return [(host, damage or next(answers)) for host, damage in hosts]


def _as_json(host: Host, answer: HostStatus | Error) -> dict[str, Any]:
    entry: dict[str, Any] = {"address": str(host.address), "name": host.name}
    if isinstance(answer, Error):
        return entry | {"error": str(answer), "sessions": None, "devices": []}
    details: dict[str, Any] = msgspec.to_builtins(answer)
    return entry | {"sessions": len(answer.clients)} | details
