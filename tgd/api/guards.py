"""Who may use the server: it checks a request's origin, its host and its key, before anything else reads it."""

from __future__ import annotations

import ipaddress
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tgd.api.errors import Refusal


@dataclass(frozen=True)
class Access:
    key: str | None = None
    origins: Collection[str] = ()  # of the web pages that may use it, or "*"
    is_insecure: bool = False  # whether it may do without a key beyond this machine

    def check(self, address: str) -> None:
        """For a server that listens on this IP address."""
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            raise ValueError("the API key has to be printable ASCII with no spaces, and not empty")
        if self.key and self.is_insecure:
            raise ValueError("give an API key or --insecure, not both")
        if not (self.key or self.is_insecure or ipaddress.ip_address(address).is_loopback):
            raise ValueError(
                f"other machines can reach {address}: set a key with --api-key or $TGD_API_KEY, "
                "or pass --insecure to let anyone there use the model"
            )
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ValueError(f"an origin looks like http://localhost:3000, or is * for any; not {origin!r}")


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        access, origin = self._access, headers.get("origin")
        if origin is not None and not {origin, "*"} & set(access.origins):
            return Refusal(f"pages from {origin!r:.200} may not use this server: see --allow-origin", 403)
        if access.key and path != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), access.key.encode()):
                return Refusal("the API key is missing or wrong", 401, code="invalid_api_key")
        elif not (access.key or access.is_insecure or _is_own_name(headers.get("host", "localhost"))):
            return Refusal("without an API key, this server answers only to localhost or an IP address", 403)
        return None


def _is_own_name(host: str) -> bool:
    """A page can make any other name point at this machine, and then counts as being of the server's own origin."""
    return bool(re.fullmatch(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", host.lower()))
