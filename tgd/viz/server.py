"""Serves the page and one file, to this machine alone."""

from __future__ import annotations

import contextlib
import os
import re
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from urllib.parse import quote

from tgd.runtime.errors import FormatError
from tgd.viz import files

_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Another site can point its own name at this machine, but cannot have a browser send one of these. The port is free
# to differ, as it may through an ssh tunnel.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Viewer(ThreadingTCPServer):
    """The file is read anew for each request, so reloading the page shows a program's latest run."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, file: Path, port: int = 0) -> None:
        files.read(file)
        self.file = file
        self.assets = {f"/{at.relative_to(_PAGE).as_posix()}": at for at in _PAGE.rglob("*") if at.suffix in _TYPES}
        self.assets["/"] = _PAGE / "index.html"
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise OSError(f"cannot listen on port {port}: {error.strerror}. Leave out --port for a free one") from None
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._answer(HTTPStatus.FORBIDDEN, b"tgd viz answers only to 127.0.0.1 and localhost")
        elif asset := self.server.assets.get(path):
            self._answer(HTTPStatus.OK, asset.read_bytes(), _TYPES[asset.suffix])
        elif path != "/file":
            self._answer(HTTPStatus.NOT_FOUND, b"not found")
        else:
            try:
                self._answer(HTTPStatus.OK, files.read(self.server.file), "application/json")
            except FormatError as error:
                self._answer(HTTPStatus.UNPROCESSABLE_ENTITY, str(error).encode(errors="replace"))

    def _answer(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
        self.send_response(status)
        headers = _HEADERS | {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        if kind == "application/json":
            headers["File-Name"] = quote(os.fsencode(self.server.file.name).decode(errors="replace"))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """The terminal keeps showing the address."""
