"""CURVE keys, as 32 raw bytes, and the token that an invitation's address ends in."""

from __future__ import annotations

import base64
import re
import secrets
import zlib
from dataclasses import dataclass, field

KEY_SIZE = 32
_VERSION = b"\x01"


def new_secret() -> bytes:
    return secrets.token_bytes(KEY_SIZE)


@dataclass(frozen=True, slots=True)
class Token:
    """All that it takes to dial a host: its public key, and a secret one that it admits."""

    host_key: bytes = field(repr=False)
    secret: bytes = field(repr=False)

    @staticmethod
    def parse(text: str) -> Token | None:
        """None for what is not a whole token. A mail or a terminal may have wrapped it."""
        text = "".join(text.split())
        if not re.fullmatch(r"[\w-]{92}", text, re.ASCII):
            return None
        data = base64.urlsafe_b64decode(text)
        token = Token(data[1 : 1 + KEY_SIZE], data[1 + KEY_SIZE : -4])
        return token if token.reveal() == text else None

    def reveal(self) -> str:
        body = _VERSION + self.host_key + self.secret
        return base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4)).decode()


def redacted(text: str) -> str:
    """A user's text, fit to be quoted back: without what may be a token, or a piece of one, wrapped or not."""
    return re.sub(r"(?=[\w-]*[A-Z])[\w-]{24,}(?:\s+[\w-]+)*", "...", text, flags=re.ASCII)
