"""Messages to bytes and back. What arrives is data within limits, of the expected type, or a ProtocolError."""

from typing import Any, Generic, NoReturn, TypeVar

import msgpack
import msgspec

from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire.base import MAX_ARRAY, MAX_FRAME, Message

T = TypeVar("T")
_RAW = (bytes,)
_encode = msgspec.msgpack.Encoder().encode


def encode(message: Message) -> bytes:
    return _encode(message)


class Decoder(Generic[T]):
    """Decodes the messages of one union."""

    def __init__(self, union: Any, max_size: int = MAX_FRAME) -> None:
        self._max_size = max_size
        # Inside a struct, msgspec works out how to check the union once, not for each message.
        self._wrapper = msgspec.defstruct("Frame", [("message", union)], array_like=True)

    def __call__(self, frame: bytes | memoryview) -> T:
        if len(frame) > self._max_size:
            raise ProtocolError(f"a message of {len(frame)} bytes is past the limit of {self._max_size}")
        try:
            data = msgpack.unpackb(
                frame,
                ext_hook=_refuse_extension,
                max_str_len=MAX_FRAME,
                max_bin_len=MAX_FRAME,
                max_array_len=min(MAX_ARRAY, len(frame)),
                max_map_len=min(MAX_ARRAY, len(frame)),
            )
            wrapped: Any = msgspec.convert((data,), self._wrapper, builtin_types=_RAW)
        except (ValueError, TypeError, RecursionError, msgpack.UnpackException, msgspec.ValidationError) as error:
            raise ProtocolError(f"a message is malformed: {error or type(error).__name__}") from None
        message: T = wrapped.message
        return message


def _refuse_extension(code: int, data: bytes) -> NoReturn:
    raise ValueError(f"extension type {code} is not part of the protocol")
