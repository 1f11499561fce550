"""A host's own key, and the clients that it has invited. It keeps only their public keys."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from tgd.runtime.errors import FormatError
from tgd.runtime.files import records
from tgd.runtime.keys.tokens import KEY_SIZE, Token, new_secret
from tgd.runtime.wire.sockets import public_key


class _Key(records.Record, frozen=True):
    key: Annotated[bytes, Meta(min_length=KEY_SIZE, max_length=KEY_SIZE)]


class Invitations:
    def __init__(self, home: Path) -> None:
        self.folder = home / "invitations"
        self.key_path = home / "host-key.json"

    def host_secret(self) -> bytes:
        """The host's secret key, which is made on first use."""
        if not self.key_path.exists():
            with contextlib.suppress(FileExistsError):
                records.write(self.key_path, _Key(new_secret()), may_replace=False)
        try:
            return records.read(self.key_path, _Key).key
        except FormatError as error:
            raise FormatError(f"{error}. Restore it, or else delete it and invite every client again") from None

    def own_token(self) -> Token:
        return Token(public_key(secret := self.host_secret()), secret)

    def invite(self, name: str) -> Token:
        path = records.named(self.folder, name)
        token = Token(public_key(self.host_secret()), new_secret())
        try:
            records.write(path, _Key(public_key(token.secret)), may_replace=False)
        except FileExistsError:
            raise ValueError(f"{name} is invited already. For a new address, first run `tgd revoke {name}`") from None
        return token

    def revoke(self, name: str) -> None:
        try:
            records.named(self.folder, name).unlink()
        except FileNotFoundError:
            raise ValueError(f"{name} is not invited; {', '.join(self.names()) or 'nobody'} is") from None

    def names(self) -> list[str]:
        return records.names_in(self.folder)

    def key_of(self, name: str) -> bytes | None:
        """A damaged invitation admits nobody, and leaves the others as they are. OSError means that it cannot tell."""
        try:
            return records.read(records.named(self.folder, name), _Key).key
        except (FileNotFoundError, IsADirectoryError, FormatError):
            return None

    def name_of(self, key: bytes) -> str | None:
        for name in self.names():
            with contextlib.suppress(PermissionError):
                if self.key_of(name) == key:
                    return name
        return None
