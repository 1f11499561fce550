"""A network switch in a process of its own, which gives each port a rate and each packet a delay.

It needs no netem, which many kernels lack. Its ports are TUN devices that pass on TCP's segments of up to 64 KiB whole,
so a gigabit costs it only a few thousand packets a second. Each is charged for the Ethernet frames it stands for.
"""

import contextlib
import fcntl
import heapq
import itertools
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Mapping

DEVICE = "shaped0"
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_FLAGS = 0x0001 | 0x1000 | 0x4000  # IFF_TUN, IFF_NO_PI, IFF_VNET_HDR
_OFFLOADS = 0x01 | 0x02  # TUN_F_CSUM, TUN_F_TSO4
_PREFIX = 10  # bytes before each packet, which say how it would be cut up
_TARGET = slice(_PREFIX + 16, _PREFIX + 20)
_HEADERS, _PAYLOAD, _FRAMING = 52, 1448, 38  # bytes of a frame: TCP's and IP's, the most data, and Ethernet's
_QUEUE = 0.05  # seconds of a port's traffic, past which packets are dropped


def open_port() -> int:
    """Makes DEVICE in this thread's network namespace, for as long as the descriptor is open."""
    port = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _FLAGS))
    fcntl.ioctl(port, _TUNSETOFFLOAD, _OFFLOADS)
    return port


def forward(ports: Mapping[bytes, int], rate: float, delay: float) -> None:
    """Between the ports of these addresses, at so many bytes a second each way, until standard input ends."""
    sending, receiving = (dict.fromkeys(ports.values(), 0.0) for _ in range(2))  # until when each port is busy
    flying: list[tuple[float, int, int, bytes]] = []
    numbers, watched = itertools.count(), [*ports.values(), 0]
    while True:
        ready = select.select(watched, [], [], max(flying[0][0] - time.monotonic(), 0) if flying else None)[0]
        if 0 in ready:
            return
        for source in ready:
            packet, now = os.read(source, _PREFIX + (1 << 16)), time.monotonic()
            if (target := ports.get(packet[_TARGET])) and max(
                sending[source], receiving[target] - delay
            ) < now + _QUEUE:
                data = len(packet) - _PREFIX - _HEADERS
                seconds = (data + max(-(-data // _PAYLOAD), 1) * (_HEADERS + _FRAMING)) / rate
                sending[source] = max(sending[source], now) + seconds
                arrival = sending[source] + delay
                # A port's other senders share its rate, but one whose own queue is long must not hold theirs up.
                receiving[target] = max(receiving[target], now + delay) + seconds
                heapq.heappush(flying, (max(arrival, receiving[target]), next(numbers), target, packet))
        while flying and flying[0][0] <= time.monotonic():
            os.write(*heapq.heappop(flying)[2:])


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):  # a packet should not wait for a busy core
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    pairs = (word.split("=") for word in sys.argv[3:])
    forward({socket.inet_aton(address): int(port) for address, port in pairs}, *map(float, sys.argv[1:3]))
