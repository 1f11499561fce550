"""A peer's server, in the namespaces that `rivals` gives it: so any port is free, and it ends with the peer."""

import os
import time
from collections.abc import Sequence
from subprocess import DEVNULL

import psutil


def start_server(command: Sequence[str], port: int, **environment: str) -> psutil.Popen:
    """Returns once it listens on that port."""
    server = psutil.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, env=os.environ | environment)
    while not any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in server.net_connections()):
        time.sleep(0.05)
        if server.poll() is not None:
            raise SystemExit(f"`{' '.join(command)}` did not start: run it to see why")
    return server
