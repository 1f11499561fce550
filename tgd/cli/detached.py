"""The hidden commands that `tgd up` and `tgd down` run on the other machine."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from typing import Annotated

from typer import Argument

from tgd.runtime import settings
from tgd.runtime.address import Address
from tgd.runtime.files.atomic import make_private
from tgd.runtime.keys.invitations import Invitations


def start_detached(name: str, listen: str, flags: Annotated[list[str] | None, Argument()] = None) -> None:
    """Prints how it came by the daemon, its port, and a token, which thus travels only inside ssh."""
    from tgd.client.cluster.daemons import Daemon
    from tgd.daemon import running

    if "--insecure" in (flags or []):
        raise ValueError("`tgd up` starts only daemons that encrypt")
    port = Address.parse(listen).port
    if not (is_adopted := port in {daemon.port for daemon in running.find()}):
        make_private(settings.home())
        log = settings.home() / f"{socket.gethostname()}.log"
        port = Daemon(["--listen", listen, *(flags or [])], log=log).address().port
    invitations = Invitations(settings.home())
    with contextlib.suppress(ValueError):
        invitations.revoke(name)
    print("adopted" if is_adopted else "started", port, invitations.invite(name).reveal())


def stop_detached(name: str, port: int) -> None:
    """With a port of 0 it only revokes."""
    from tgd.daemon import running

    for daemon in running.find():
        if daemon.port == port:
            os.kill(daemon.pid, signal.SIGTERM)
            while daemon in running.find():  # as long as its --drain, at most
                time.sleep(0.1)
    with contextlib.suppress(ValueError):
        Invitations(settings.home()).revoke(name)
