"""A TCP proxy on the loopback that can be cut, slowed and listened in on."""

import contextlib
import socket
import threading
import time

from tgd.daemon.options import ENGINE_OFFSETS
from tgd.runtime.address import Address


class Proxy:
    """It stands at another loopback address, `at`. With `engines`, the ports of that many are forwarded too."""

    def __init__(self, target, at="127.0.0.2", engines=0, port=None):
        self.rate = None  # bytes a second, on each connection
        self.overheard = None  # set it to a bytearray
        self.connections = 0
        self._is_cut = False
        self._live, self._stalled, self._listeners = set(), set(), []
        self.address = Address(at, self._listen(at, target.port if port is None else port, target))
        for offset in ENGINE_OFFSETS[:engines]:
            self._listen(at, self.address.port + offset, target.at_offset(offset))

    @contextlib.contextmanager
    def cut(self, how="reset"):
        """A reset closes every connection. In a black hole they stay open, and never carry anything again."""
        self._is_cut = how
        for end in list(self._live):
            self._stalled.add(end) if how == "black hole" else _shut(end)
        try:
            yield
        finally:
            self._is_cut = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for end in (*self._listeners, *self._live):
            _shut(end)
        for listener in self._listeners:
            listener.close()

    def _listen(self, at, port, target):
        self._listeners.append(listener := socket.create_server((at, port), backlog=128))
        threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()
        return listener.getsockname()[1]

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0], target), daemon=True).start()

    def _serve(self, near, target):
        with near, contextlib.suppress(OSError), socket.create_connection((target.location, target.port)) as far:
            self.connections += 1
            self._live |= {near, far}
            if self._is_cut == "black hole":
                self._stalled |= {near, far}
            if self._is_cut != "reset":
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                (back := threading.Thread(target=self._pump, args=(far, near), daemon=True)).start()
                self._pump(near, far)
                back.join()
            self._live -= {near, far}
            self._stalled -= {near, far}

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14 if self.rate else 1 << 18):
                if self.overheard is not None:
                    self.overheard += data
                if self.rate:
                    time.sleep(len(data) / self.rate)
                if source not in self._stalled:
                    sink.sendall(data)
        _shut(source), _shut(sink)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
