"""The listening socket, and the server's life from its first request to its last."""

from __future__ import annotations

import asyncio
import math
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from tgd.api.guards import Access
from tgd.runtime.address import Address

_LAST_WORDS = 2  # seconds in which clients may read why their answers were cut off
_DRAINING = "[open requests have {:g} seconds to end. Another Ctrl-C cuts them off]"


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
    """Until SIGTERM or SIGINT. Open requests then have `drain` seconds, after which `cut_off` has to end them.

    A second SIGINT ends that wait.
    """

    class Server(uvicorn.Server):
        is_cut_off = False

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            loop = asyncio.get_running_loop()
            if sig == signal.SIGINT and not self.is_cut_off:
                if self.should_exit:  # uvicorn would leave at once, and tell the clients nothing
                    self.is_cut_off = True
                    loop.call_soon_threadsafe(self.end_answers)
                    return
                if self.server_state.tasks:
                    loop.call_soon_threadsafe(lambda: print(_DRAINING.format(drain), file=sys.stderr))
            super().handle_exit(sig, frame)

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            host, port = listener.getsockname()[:2]
            print(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            asyncio.get_running_loop().call_later(drain, self.end_answers)
            await super().shutdown(sockets)

        def end_answers(self) -> None:
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, cut_off)  # it may wait for a silent host, and the clients are told meanwhile
            loop.call_later(_LAST_WORDS, self.hang_up)

        def hang_up(self) -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again when it is done
        signal.signal(number, lambda *_: None)
    patience = math.ceil(drain) + 2 * _LAST_WORDS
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
