"""The way to an engine, for its client and for that client's other engines."""

from tgd.runtime.keys.tokens import Token
from tgd.runtime.wire.base import Key, Label, Message


class EngineEndpoint(Message, frozen=True, tag="Door"):  # the tag of protocol version 1
    daemon: Label  # an address
    offset: int
    ticket: Key
    host_key: Key | None  # None for a daemon that does not encrypt

    @property
    def token(self) -> Token | None:
        return Token(self.host_key, self.ticket) if self.host_key else None

    def __repr__(self) -> str:
        return f"<EngineEndpoint of {self.daemon}>"
