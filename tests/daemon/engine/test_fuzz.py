"""Two engines' rules on real devices, fed random sessions through the real decoder.

A sound session has to read back what a model of plain arrays holds. A damaged one may be refused, but nothing may
raise, and nothing may be left running.
"""

import copy
import random
import select
from collections import Counter, deque
from functools import partial

import msgpack
import numpy as np
import pytest

from tgd.daemon.engine.executor import Executor
from tgd.daemon.engine.session import Session
from tgd.daemon.supervisor.memory_accounts import MemoryAccounts
from tgd.daemon.tasks.actions import Compile, SendToClient, SendToPeer
from tgd.daemon.weight_cache import WeightCache
from tgd.runtime import backends, settings
from tgd.runtime.backends.discovery import discover
from tgd.runtime.collectives import Collective
from tgd.runtime.devices import OPENCL_C
from tgd.runtime.errors import ProtocolError
from tgd.runtime.expr import Apply, Var
from tgd.runtime.items import Symbol
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire.base import INLINE, Failure
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.endpoint import EngineEndpoint
from tgd.runtime.wire.peers import Chunk, Grant

# It touches one byte whatever it is told, since what a kernel does to its own engine is not the engine's fault.
SOURCE = "__kernel void add(__global uchar *x, int n) { if (x && get_global_id(0) == 0) x[0] += n; }"
ODD = [0, 1, 2, 3, -1, 127, 4096, INLINE + 1, 1 << 31, (1 << 62) - 1, (1 << 64) - 1, -(1 << 63), 0.5, float("nan")]
ODD += [None, True, "", "n", "add", "int8", "bool", "bfloat16", b"", b"1234", bytes(8), [], [0], [[0, 1, 0]], {}]
ODD += [["var", "n", None], ["apply", "//", 1, 0], ["apply", "*", 1 << 61, 8], ["symbol", 1 << 40, "int8"]]
decode_batch, decode_peer = Decoder(wire.Batch), Decoder(Chunk | Grant)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    [offer] = discover(settings.backend(), cpu_devices=1).offers
    cache = WeightCache(tmp_path_factory.mktemp("cache"), 1 << 20)
    devices = backends.load(offer.info.backend).open_devices([offer])
    return offer.limited_to(8 << 20).info, Executor(devices, cache), devices[0].build(SOURCE, OPENCL_C)


def sound_session(pick):
    """Commands as (host, command), and what each read has to give."""
    endpoint, n = EngineEndpoint("tgd://x", 1, bytes(32), None), Var("n", (0, 99))
    commands = [(host, wire.Meet(1 - host, endpoint, bytes(32), 1)) for host in (0, 1)]
    commands += [(host, wire.Build(0, 0, OPENCL_C, SOURCE)) for host in (0, 1)]
    commands += [(host, wire.Record(pick.choice([0, 5, 999]))) for host in (0, 1)]
    arrays, expected = {}, {}
    for number in range(1, pick.randrange(5, 40)):
        kind = (
            pick.choice(["alloc", "add", "add", "copy", "copy", "read", "read", "free"]) if len(arrays) > 1 else "alloc"
        )
        if kind == "alloc":
            host, data = pick.randrange(2), pick.randbytes(pick.choice([100, 300, INLINE + 200]))
            arrays[number] = host, np.frombuffer(data, np.uint8).copy()
            commands += [(host, wire.Alloc(number, 0, len(data))), (host, wire.Write(number, 0, data, number % 2 == 0))]
            commands += [(host, wire.Recall(1000 + number, number, 0, 100, bytes(32)))]
            continue
        (first, (host, array)), (second, (far, other)) = pick.sample(sorted(arrays.items()), 2)
        value, size = pick.randrange(100), min(len(array), len(other))
        if kind == "add":
            launch = wire.Launch(0, "add", [0, Symbol(n, "int32")], (Apply("+", n, 1),), (1,), [0], [0])
            commands.append((host, wire.Capture(number, [(0, len(array))], [launch])))
            commands += [(host, wire.Replay(number, run, [(0, first, 0)], {"n": value})) for run in range(3)]
            array[0] = (int(array[0]) + 3 * value) % 256
        elif kind == "copy" and host != far and value % 2:
            algorithm, greatest = pick.choice(["direct", "tree", "ring"]), Collective("all_reduce", "maximum", "uint8")
            for where, handle in ((host, first), (far, second)):
                step = wire.Exchange(0, 0, size, greatest, algorithm, [0, 1], where, 0)
                commands.append((where, wire.Capture(number, [(0, size)], [step])))
                commands.append((where, wire.Replay(number, 1, [(0, handle, 0)], {})))
            array[:size] = other[:size] = np.maximum(array[:size], other[:size])
        elif kind == "copy":
            length = Apply("+", n, size - 99)
            parts = [(host, [first, second], wire.Copy(1, 0, length))]
            if host != far:
                parts = [
                    (host, [first], wire.Send(0, length, far, 0)),
                    (far, [second], wire.Receive(0, length, host, 0)),
                ]
            for where, handles, step in parts:
                bindings = [(slot, handle, 0) for slot, handle in enumerate(handles)]
                commands.append((where, wire.Capture(number, [(0, size)] * len(handles), [step])))
                commands.append((where, wire.Replay(number, 1, bindings, {"n": value})))
            other[: size - 99 + value] = array[: size - 99 + value]
        elif kind == "read":
            commands += [(host, wire.Read(number, first, 0, 100)), (host, wire.Sync(2000 + number, value % 2 == 0))]
            expected[number] = array[:100].tobytes()
        else:
            commands.append((host, wire.Free([first])))
            del arrays[first]
    return [*commands, (0, wire.Collect(3000)), (1, wire.Clock(3001))], expected


def damaged(frame, pick):
    if pick.random() < 0.1:
        at = pick.randrange(min(len(frame), 60))
        return frame[:at] + pick.randbytes(pick.randrange(3)) + frame[at + pick.randrange(3) :]
    tree, places = msgpack.unpackb(frame), []
    unvisited = [tree]
    while unvisited:
        node = unvisited.pop()
        keys = [key for key in (node if isinstance(node, dict) else range(len(node))) if node[key] != SOURCE]
        places += [(node, key) for key in keys if key != 0 or not isinstance(node[0], str)]
        unvisited += [node[key] for key in keys if isinstance(node[key], list | dict)]
    node, key = pick.choice(places)
    is_nudged = isinstance(node[key], int) and pick.random() < 0.6
    node[key] = node[key] + pick.choice([-1, 1, 64, 128]) if is_nudged else copy.deepcopy(pick.choice(ODD))
    return msgpack.packb(tree)


def is_endless(batch):
    """A launch of billions of work-items is legal, and only takes too long."""
    steps = [step for command in batch.commands for step in getattr(command, "steps", ())]
    numbers = [int(word) for step in steps for word in repr(getattr(step, "global_size", "")).translate(DIGITS).split()]
    return any(number > 1 << 20 for number in numbers)


DIGITS = {code: " " for code in range(128) if not chr(code).isdigit()}


def play(machine, seed):
    info, executor, binary = machine
    pick = random.Random(seed)
    commands, expected = sound_session(pick)
    damage = pick.choice([0, 0.02, 0.05])
    sessions = [Session("h", [info], executor.allocate, partial(MemoryAccounts([8 << 20]).claim, 0)) for _ in range(2)]
    inboxes, replies, owners = [deque(), deque()], [], {}

    def complete(task, result):
        owners.pop(task).complete(task, result)

    def take(session, decode, frame, apply):
        try:
            message = decode(damaged(frame, pick) if pick.random() < damage else frame)
        except ProtocolError as error:
            session.abort(error)
        else:
            if not (isinstance(message, wire.Batch) and is_endless(message)):
                apply(message)

    def work(host):
        session = sessions[host]
        for action in session.actions():
            if isinstance(action, SendToClient):
                replies.append(action.report.reply)
            elif isinstance(action, SendToPeer):
                inboxes[1 - host].append((encode(action.body), action.payload and memoryview(bytes(action.payload))))
            elif isinstance(action, wire.Meet):
                met[host].add(action.peer)
            elif isinstance(action, tuple) and action[1] == Compile(0, SOURCE, OPENCL_C):
                session.complete(action[0], binary)  # a build would take most of the time
            elif not isinstance(action, wire.Forget):
                owners[action[0]] = session
                executor.start(*action, complete)
        if inboxes[host] and 1 - host in met[host]:
            frame, payload = inboxes[host].popleft()
            take(session, decode_peer, frame, lambda body: session.on_peer(1 - host, body, payload))
            return True
        return False

    def settle():
        while True:
            has_heard = work(0) | work(1) | work(0)
            if owners:
                if not executor.poll(complete):
                    executor.watch_fences()
                    assert select.select([executor.workers.wakeup], [], [], 60)[0], "a device never answered"
                    executor.workers.collect(complete)
            elif not (has_heard or any(s._scheduler.runnable and not s._fatal for s in sessions)):
                return

    met = [set(), set()]
    for host, command in commands:
        take(
            sessions[host], decode_batch, encode(wire.Batch([command])), partial(sessions[host].on_batch, payload=None)
        )
        if pick.random() < 0.3:
            work(pick.randrange(2))
    settle()
    if not damage:
        assert {reply.request: reply.data for reply in replies if isinstance(reply, wire.Data)} == expected
    # What still waits, waits for a peer that was told something else. A client that gives that peer up ends it.
    for session, peers in zip(sessions, met):
        session.on_batch(wire.Batch([wire.Forget(peer, Failure("HostLost", "")) for peer in peers]), None)
    settle()
    assert not any(session.is_busy for session in sessions)
    return "refused" if any(isinstance(reply, wire.Fatal) for reply in replies) else "damaged" if damage else "sound"


@pytest.mark.parametrize("count", [600, pytest.param(20_000, marks=[pytest.mark.slow, pytest.mark.timeout(7200)])])
def test_random_sessions(machine, count):
    outcomes = Counter()
    for seed in range(count):
        try:
            outcomes[play(machine, seed)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(outcomes[outcome] for outcome in ("sound", "damaged", "refused")) > count // 20
