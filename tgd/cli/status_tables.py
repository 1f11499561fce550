"""Hosts' status as tables. Names come from others, so they are shown as text and never read as markup."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from tgd.client.cluster.hosts import Host
from tgd.runtime.devices import format_bytes
from tgd.runtime.errors import Error
from tgd.runtime.wire.admission import ClientStatus, HostStatus

Snapshot: TypeAlias = Sequence[tuple[Host, HostStatus | Error]]
_BAR = 20


def render(now: Snapshot, before: Snapshot | None = None) -> RenderableType:
    """With `before`, work is shown as rates since then, and otherwise as totals."""
    earlier = {
        (host, client.engine): client
        for host, status in before or ()
        if not isinstance(status, Error)
        for client in status.clients
    }
    per = "" if before is None else "/s"
    parts: list[RenderableType] = []
    for host, status in now:
        parts += [""] if parts else []
        if isinstance(status, Error):
            parts.append(_text(str(status), "red"))
            continue
        devices = _table("", "device", "kind", "back end", "", ">used", ">total")
        for number, device in enumerate(status.devices):
            filled = min(_BAR, -(-_BAR * device.memory_used // max(device.memory_total, 1)))
            bar = Text.assemble(("#" * filled, "green"), ("." * (_BAR - filled), "dim"))
            sizes = map(format_bytes, (device.memory_used, device.memory_total))
            devices.add_row(f"#{number}", *map(_text, (device.name, device.kind, device.backend)), bar, *sizes)
        parts += [_heading(host, status), devices]
        if status.clients:
            clients = _table("", "client", "program", "state", ">for", ">memory", f">kernels{per}", f">to hosts{per}")
            for client in status.clients:
                work = _work(client) if before is None else _rates(client, earlier.get((host, client.engine)))
                state = (
                    f"silent {_span(client.silence)}" if client.silence > 2 else "busy" if client.is_busy else "idle"
                )
                figures = _span(client.seconds), format_bytes(client.memory_used), *work
                clients.add_row("  ", _text(client.name), _text(client.label), state, *figures)
            parts.append(clients)
    return Group(*parts)


def _heading(host: Host, status: HostStatus) -> Text:
    count = len(status.clients)
    facts = [
        *([str(host.address)] if host.name != str(host.address) else []),
        f"tgd {status.version}",
        f"up {_span(status.seconds)}",
        "encrypted" if status.is_encrypted else "insecure" if host.address.port else "local",
        f"{count} client{'s' * (count != 1)}",
        *(
            [f"cache {format_bytes(status.cache_used)} of {format_bytes(status.cache_limit)}"]
            * (status.cache_limit > 0)
        ),
        *(["draining"] * status.is_draining),
    ]
    return Text.assemble(_text(host.name, "bold"), "  ", _text(", ".join(facts)))


def _work(client: ClientStatus) -> tuple[str, str]:
    return f"{client.kernels:,}", format_bytes(client.peer_bytes)


def _rates(client: ClientStatus, earlier: ClientStatus | None) -> tuple[str, str]:
    if earlier is None or (seconds := client.seconds - earlier.seconds) <= 0:
        return "", ""
    kernels, sent = (client.kernels - earlier.kernels) / seconds, (client.peer_bytes - earlier.peer_bytes) / seconds
    return f"{kernels:,.0f}", format_bytes(int(sent))


def _table(*titles: str) -> Table:
    """A title that starts with > is of a column of figures."""
    columns = [Column(title.lstrip(">"), justify="right" if title.startswith(">") else "left") for title in titles]
    return Table(*columns, box=None, header_style="dim")


def _text(text: str, style: str = "") -> Text:
    return Text("".join(letter if letter.isprintable() else "?" for letter in text), style)


def _span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
