"""ZeroMQ alone, between this process and a child: a round trip, 64 MiB in frames of 1 MiB, and a ring all-reduce."""

import os
import sys

import numpy as np
import zmq
from turns import take_turns

FRAME, FRAMES = 1 << 20, 64
values, total = np.ones((FRAMES, FRAME // 4), np.float32), np.zeros((FRAMES, FRAME // 4), np.float32)


def ring(socket: zmq.Socket, rank: int) -> None:
    """Each sums one half, and they swap the sums."""
    own, other = (range(half * FRAMES // 2, (half + 1) * FRAMES // 2) for half in (rank, 1 - rank))
    for row in other:
        socket.send(values[row], copy=False)
    for row in own:
        np.add(values[row], np.frombuffer(socket.recv(copy=False), np.float32), out=total[row])
        socket.send(total[row], copy=False)
    for row in other:
        total[row] = np.frombuffer(socket.recv(copy=False), np.float32)


def serve(socket: zmq.Socket) -> None:
    while request := socket.recv():
        if request == b"bulk":
            assert sum(len(socket.recv(copy=False)) for _ in range(FRAMES)) == values.nbytes
        elif request == b"ring":
            ring(socket, 1)
        socket.send(bytes(1024))


def ask(socket: zmq.Socket, request: bytes) -> None:
    socket.send(request)
    if request == b"bulk":
        for row in values:
            socket.send(row, copy=False)
    elif request == b"ring":
        ring(socket, 0)
    socket.recv()


def main() -> None:
    is_encrypted, (public, secret), (told, tell) = "curve" in sys.argv, zmq.curve_keypair(), os.pipe()
    is_parent = os.fork()
    socket = zmq.Context().socket(zmq.DEALER)
    if not is_parent:
        if is_encrypted:
            socket.curve_server, socket.curve_secretkey = True, secret
        os.write(tell, b"%d" % socket.bind_to_random_port("tcp://127.0.0.1"))
        serve(socket)
        return
    if is_encrypted:
        socket.curve_serverkey, (socket.curve_publickey, socket.curve_secretkey) = public, zmq.curve_keypair()
    socket.connect(f"tcp://127.0.0.1:{os.read(told, 16).decode()}")
    try:
        ask(socket, b"ring")
        assert (total == 2).all()
        take_turns({name: lambda name=name: ask(socket, name.encode()) for name in ("trip", "bulk", "ring")})
    finally:
        socket.send(b"")
        os.wait()


main()
