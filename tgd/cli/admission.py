"""`tgd invite` and `tgd revoke` on a host, and `tgd add` and `tgd forget` on a client."""

import contextlib
import socket
import sys
from typing import Annotated

from typer import Argument, Option

from tgd.runtime import settings
from tgd.runtime.address import DEFAULT_PORT, Address
from tgd.runtime.errors import FormatError
from tgd.runtime.files import records
from tgd.runtime.keys.invitations import Invitations


def invite(
    name: Annotated[str, Argument(help="Whom it is for, as logs and `tgd status` will show it.")],
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="What the client dials. Default: the running daemon's address.")
    ] = None,
) -> None:
    """On a host: print an address that lets one client in. It is a secret."""
    from tgd.client.cluster.hosts import join_token
    from tgd.daemon import running

    daemons = running.find()
    known = Address.parse(daemons[0].address) if daemons else Address(socket.gethostname(), DEFAULT_PORT)
    where = known if address is None else Address.parse(address, known.port)
    if not where.port or where.is_wildcard:
        raise ValueError("--address takes the HOST or HOST:PORT that the client dials")
    print(join_token(where, Invitations(settings.home()).invite(name)))


def revoke(name: Annotated[str, Argument(help="As it was invited.")]) -> None:
    """On a host: take an invitation back, and end its sessions."""
    Invitations(settings.home()).revoke(name)


def add(
    alias: Annotated[str, Argument(help="A short name, for tgd.connect and --hosts.")],
    address: Annotated[str, Argument(help="As `tgd invite` printed it. With -, it is read from standard input.")],
) -> None:
    """On a client: keep an address under a short name."""
    from tgd.client.cluster import hosts

    path = hosts.alias_path(alias)
    with contextlib.suppress(FormatError):
        if (earlier := hosts.read_alias(alias)) and earlier.shell:
            raise ValueError(f"{alias} was started by `tgd up`: first run `tgd down {alias}`, or `tgd forget {alias}`")
    text = sys.stdin.read() if address == "-" else address
    records.write(path, hosts.Alias(hosts.join_token(*hosts.split_token(text))))


def forget(alias: Annotated[str, Argument(help="As `tgd add` or `tgd up` named it.")]) -> None:
    """On a client: remove an alias, and its token."""
    from tgd.client.cluster import hosts

    try:
        hosts.alias_path(alias).unlink()
    except FileNotFoundError:
        raise ValueError(f"there is no alias {alias}, only: {', '.join(hosts.aliases()) or 'none'}") from None
