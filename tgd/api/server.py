"""The listening socket, and the server's life from its first request to its last."""

from __future__ import annotations

import asyncio
import math
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from tgd.api.guards import Access
from tgd.runtime.address import Address

_LAST_WORDS = 2  # seconds in which clients may read why their answers were cut off


def bind(address: Address, access: Access) -> socket.socket:
    """Takes the port, so that a taken one is known before the model loads. Connections are refused until `serve`."""
    if address.port is None:
        raise ValueError(f"--listen takes HOST:PORT, not {address}")
    try:
        found = socket.getaddrinfo(address.location, address.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, place = min(found, key=lambda each: each[0])
        access.check(str(place[0]))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(place)
    except OSError as error:
        raise OSError(f"cannot listen on {address.location}:{address.port}: {error.strerror}") from None
    return listener


def serve(app: ASGIApp, listener: socket.socket, drain: float, cut_off: Callable[[], None]) -> None:
    """Until SIGTERM or SIGINT. Open requests then have `drain` seconds, after which `cut_off` has to end them."""

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            host, port = listener.getsockname()[:2]
            print(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            asyncio.get_running_loop().call_later(drain, cut_off)
            await super().shutdown(sockets)

    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again when it is done
        signal.signal(number, lambda *_: None)
    patience = math.ceil(drain) + _LAST_WORDS
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=patience,
    )
    Server(config).run([listener])
