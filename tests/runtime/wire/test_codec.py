import contextlib
import random

import msgpack
import pytest

from tgd import ProtocolError
from tgd.runtime.expr import Apply, Var, evaluate
from tgd.runtime.items import Symbol
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire.admission import DeviceStatus, FromSupervisor, Hello, HostStatus, Status, ToSupervisor
from tgd.runtime.wire.base import MAX_ARRAY, MAX_FRAME, Failure
from tgd.runtime.wire.channel import decoder_for
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.peers import Chunk, Grant
from tgd.runtime.wire.stream import Packet, Switch

decode = Decoder(wire.Batch | Hello)
KEY = bytes(32)
SIZE = Apply("*", Var("n", (0, 9)), 4)
LAUNCH = wire.Launch(1, "f", [0, b"\0\0\0\0", Symbol(SIZE, "int32")], (SIZE, 2), (1, 1), [0], [0])
BATCH = wire.Batch([wire.Capture(2, [(0, 36)], [LAUNCH]), wire.Replay(2, 1, [(0, 3, 0)], {"n": 2, "s": 0.5})])


def test_messages_come_back_as_they_were():
    assert decode(encode(BATCH)) == BATCH


def test_the_greeting_has_its_documented_form():
    assert msgpack.unpackb(encode(Hello((1, 1), 30.0, KEY, "a", "b"))) == ["Hello", [1, 1], 30.0, KEY, "a", "b"]


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        encode(BATCH)[:-1],
        encode(BATCH) + b"\0",
        b"\xdd\xff\xff\xff\xff",
        b"\x91" * 100_000 + b"\0",
        msgpack.packb(["Batch", [["Free", [-1]]]]),
        msgpack.packb(["Batch", [], "extra"]),
        msgpack.packb(["Batch", [["Write", 1, 0, msgpack.ExtType(1, b"x")]]]),
        msgpack.packb(["Batch", [["Write", 1, 0, "text"]]]),
        msgpack.packb(["Batch", [["Free", [0] * (MAX_ARRAY + 1)]]]),
        msgpack.packb(["Batch", [["Write", 1, 0, bytes(MAX_FRAME)]]]),
        msgpack.packb(["Eval", "1 + 1"]),
    ],
    ids=range(12),
)
def test_what_is_malformed_is_a_protocol_error(frame):
    with pytest.raises(ProtocolError):
        decode(frame)


@pytest.mark.parametrize(
    "count", [10_000, pytest.param(5_000_000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_a_damaged_message_is_refused_or_well_typed(count):
    pick, accepted = random.Random(0), 0
    status = HostStatus("1", 1.0, True, False, [DeviceStatus("cpu", "cpu", 8, 1)], [], 0, 0, {"kernels": 1})
    samples = [
        (decoder_for(wire.Batch), Packet(1, 0, BATCH)),
        (decoder_for(wire.Batch), Switch(KEY, (1, 2), False, 0)),
        (decoder_for(wire.Report), Packet(1, 0, wire.Report(5, wire.Data(1, Failure("HostLost", "gone"))))),
        (decoder_for(Chunk | Grant), Packet(1, 0, Chunk((1, 2, 3), 0, b"data"))),
        (Decoder(ToSupervisor), Hello((1, 1), 30.0, KEY, "a", "b")),
        (Decoder(FromSupervisor), Status(status)),
    ]
    for _ in range(count):
        decoder, message = pick.choice(samples)
        frame = bytearray(encode(message))
        for _ in range(pick.randint(1, 3)):
            at = pick.randrange(len(frame))
            frame[at : at + pick.randrange(3)] = pick.randbytes(pick.randrange(3))
        with contextlib.suppress(ProtocolError):
            again = encode(decoder(frame))
            accepted += 1
            assert encode(decoder(again)) == again
    assert count // 100 < accepted < count // 2


@pytest.mark.parametrize(
    ("expr", "values"),
    [(SIZE, {}), (SIZE, {"n": 10}), (Var("s"), {"s": 0.5}), (Apply("//", 1, 0), {}), (Apply("*", 2**40, 2**40), {})],
)
def test_sizes_are_checked_as_they_are_evaluated(expr, values):
    with pytest.raises(ValueError):
        evaluate(expr, values)
