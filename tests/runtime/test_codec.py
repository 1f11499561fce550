import contextlib

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tgd import ProtocolError
from tgd.runtime.expr import Apply, Var, evaluate
from tgd.runtime.items import Symbol
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire.admission import Hello
from tgd.runtime.wire.codec import Decoder, encode

decode = Decoder(wire.Batch | Hello)
SIZE = Apply("*", Var("n", (0, 9)), 4)
LAUNCH = wire.Launch(1, "f", [0, b"\0\0\0\0", Symbol(SIZE, "int32")], (SIZE, 2), (1, 1), [0], [0])
BATCH = wire.Batch(1, 0, [wire.Capture(2, [(0, 36)], [LAUNCH]), wire.Replay(2, 1, [(0, 3, 0)], {"n": 2, "s": 0.5})])


def test_messages_come_back_as_they_were():
    assert decode(encode(BATCH)) == BATCH


def test_the_greeting_has_its_documented_form():
    assert msgpack.unpackb(encode(Hello((1, 1), 30.0))) == ["Hello", [1, 1], 30.0]


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        encode(BATCH)[:-1],
        encode(BATCH) + b"\0",
        b"\xdd\xff\xff\xff\xff",
        b"\x91" * 100_000 + b"\0",
        msgpack.packb(["Batch", -1, 0, []]),
        msgpack.packb(["Batch", 1, 0, [], "extra"]),
        msgpack.packb(["Batch", 1, 0, [["Write", 1, 0, msgpack.ExtType(1, b"x")]]]),
        msgpack.packb(["Batch", 1, 0, [["Write", 1, 0, "text"]]]),
        msgpack.packb(["Eval", "1 + 1"]),
    ],
    ids=range(10),
)
def test_what_is_malformed_is_a_protocol_error(frame):
    with pytest.raises(ProtocolError):
        decode(frame)


@given(st.integers(0, len(encode(BATCH)) - 1), st.binary(min_size=1, max_size=3))
def test_a_damaged_message_is_refused_or_well_typed(position, noise):
    frame = encode(BATCH)
    with contextlib.suppress(ProtocolError):
        assert isinstance(decode(frame[:position] + noise + frame[position + 1 :]), wire.Batch)


@pytest.mark.parametrize(
    ("expr", "values"),
    [(SIZE, {}), (SIZE, {"n": 10}), (Var("s"), {"s": 0.5}), (Apply("//", 1, 0), {}), (Apply("*", 2**40, 2**40), {})],
)
def test_sizes_are_checked_as_they_are_evaluated(expr, values):
    with pytest.raises(ValueError):
        evaluate(expr, values)
