"""An engine's rules, driven by hand: no socket and no device."""

from functools import partial, reduce
from itertools import pairwise

import pytest
from msgspec.structs import replace
from support.devices import SMALL

from tgd.daemon.engine.session import Session
from tgd.daemon.supervisor.memory_accounts import MemoryAccounts
from tgd.daemon.tasks.actions import (
    Compile,
    EnqueueBatch,
    EnqueueStep,
    Load,
    SendToClient,
    SendToPeer,
    SetArguments,
    Store,
    Synchronize,
)
from tgd.runtime.devices import OPENCL_C
from tgd.runtime.expr import MAX_DEPTH, Apply
from tgd.runtime.items import Symbol
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire.base import BATCH_COST, CHUNK, PEER_WINDOW, WINDOW, Failure
from tgd.runtime.wire.endpoint import EngineEndpoint
from tgd.runtime.wire.peers import Chunk, Grant

SIZE = PEER_WINDOW + 4 * CHUNK
MEET = wire.Meet(0, EngineEndpoint("tgd://peer", 1, bytes(32), None), bytes(32), 1)
DEEP = reduce(lambda expr, _: Apply("+", expr, 1), range(MAX_DEPTH + 1), 1)


class Rig:
    """A session with buffers 1 and 2, program 3 and peer 0. Kernels run until they are told to end."""

    def __init__(self):
        self.session = Session(
            "host", [SMALL], lambda device, size: object(), partial(MemoryAccounts([SMALL.memory_total]).claim, "it")
        )
        self.handles, self.running = 10, []
        buffers = [wire.Alloc(handle, 0, SIZE) for handle in (1, 2)]
        self.send(*buffers, wire.Build(3, 0, OPENCL_C, ""), MEET)

    def send(self, *commands):
        self.session.on_batch(wire.Batch(list(commands)), None)
        return self.actions()

    def run(self, *steps):
        self.handles += 1
        capture = wire.Capture(self.handles, [(0, SIZE)] * 2, list(steps))
        return self.send(capture, wire.Replay(self.handles, 1, [(0, 1, 0), (1, 2, 0)], {}))

    def hear(self, body):
        self.session.on_peer(0, body, None)
        return self.actions()

    def end_kernels(self):
        while self.running:
            self.session.complete(self.running.pop(0))
        return self.actions()

    def actions(self):
        """What was enqueued, and what was said."""
        seen = []
        for action in self.session.actions():
            if isinstance(action, SendToClient | SendToPeer):
                seen.append(action.report if isinstance(action, SendToClient) else action.body)
            elif not isinstance(action, wire.Meet | wire.Forget):
                task, request = action
                if isinstance(request, Synchronize):
                    self.running.append(task)
                    continue
                self.session.complete(
                    task, memoryview(bytes(request.source.size)) if isinstance(request, Load) else None
                )
                seen += [] if isinstance(request, Load | Store | Compile) else [request]
        return seen


@pytest.fixture
def rig():
    return Rig()


def kernel(writes, reads=()):
    return wire.Launch(3, "f", [writes, *reads], (1,), (1,), list(reads), [writes])


def kinds(actions):
    return [type(action) for action in actions]


def test_kernels_follow_each_other_at_once_and_a_read_waits_only_for_its_writer(rig):
    assert kinds(rig.run(kernel(0)) + rig.run(kernel(0, [1]))) == [EnqueueStep, EnqueueStep]
    assert [report.reply.request for report in rig.send(wire.Read(7, 1, 0, 4), wire.Read(8, 2, 0, 4))] == [8]
    assert [report.reply.request for report in rig.end_kernels()] == [7]


def test_a_result_leaves_while_a_later_kernel_runs(rig):
    rig.run(kernel(0), kernel(1), wire.Send(0, 4, 0, 0))
    rig.session.complete(rig.running.pop(0))
    assert (kinds(rig.actions()), len(rig.running)) == ([Chunk], 1)


def test_a_receiver_grants_credit_once_its_buffer_is_free(rig):
    rig.run(kernel(1, [0]))
    assert rig.run(wire.Receive(0, SIZE, 0, 5)) == []
    assert rig.end_kernels() == [Grant((rig.handles, 1, 5), 0)]


def test_a_sender_keeps_within_its_window_and_holds_its_buffer_to_the_end(rig):
    assert rig.run(wire.Send(0, SIZE, 0, 0), kernel(0)) == []
    transfer = (rig.handles, 1, 0)
    assert kinds(rig.hear(Grant(transfer, 0))) == [Chunk] * (PEER_WINDOW // CHUNK)
    assert kinds(rig.hear(Grant(transfer, CHUNK))) == [Chunk]
    assert EnqueueStep not in kinds(rig.hear(Grant(transfer, SIZE - CHUNK)))
    assert kinds(rig.hear(Grant(transfer, SIZE))) == [EnqueueStep]


def test_a_receiver_grants_more_well_within_the_window_and_at_the_end(rig):
    size = SIZE - 3
    [first] = rig.run(wire.Receive(0, size, 0, 0))
    chunks = [Chunk(first.transfer, at, bytes(min(CHUNK, size - at))) for at in range(0, size, CHUNK)]
    grants = [0] + [grant.stored for chunk in chunks for grant in rig.hear(chunk)]
    assert grants[-1] == size
    assert max(later - earlier for earlier, later in pairwise(grants)) <= PEER_WINDOW // 2


def test_small_data_may_arrive_before_its_receive(rig):
    rig.hear(Chunk((rig.handles + 1, 1, 0), 0, b"1234"))
    assert kinds(rig.run(wire.Receive(0, 4, 0, 0), kernel(1, [0]))) == [EnqueueStep]


def test_a_long_kernel_batch_gets_its_arguments_while_it_waits_for_a_peer(rig):
    rig.run(wire.Receive(0, 4, 0, 0), *[kernel(1, [0])] * 20)
    rig.hear(Chunk((rig.handles, 1, 0), 0, b"1234"))[0].batch.prepared = object()
    rig.end_kernels()
    assert kinds(rig.send(*[wire.Replay(rig.handles, number, [], {}) for number in (2, 3)])) == [SetArguments]
    enqueued, following = rig.hear(Chunk((rig.handles, 2, 0), 0, b"1234"))
    assert kinds([enqueued, following]) == [EnqueueBatch, SetArguments]
    assert (enqueued.replay.command.number, following.replay.command.number) == (2, 3)


def test_a_lost_peer_spoils_what_waited_for_it_and_the_failure_travels_on(rig):
    failure = Failure("HostLost", "peer is gone", "id")
    rig.run(wire.Receive(0, SIZE, 0, 0), kernel(1, [0]))
    assert rig.send(wire.Forget(0, failure), wire.Read(1, 2, 0, 4)) == []
    assert [report.reply.data for report in rig.end_kernels()] == [failure]


def test_credit_returns_only_for_finished_work(rig):
    count = WINDOW // BATCH_COST
    assert wire.Report not in kinds([action for _ in range(count) for action in rig.run(kernel(0))])
    assert rig.end_kernels()[-1].credit >= WINDOW * 3 // 4


@pytest.mark.parametrize(
    "command",
    [
        wire.Alloc(1, 0, 4),
        wire.Alloc(9, 1, 4),
        wire.Free([9]),
        wire.Read(1, 1, SIZE - 3, 4),
        wire.Read(1, 1, 0, CHUNK + 1),
        wire.Write(1, 0, None),
        wire.Build(9, 0, "ptx", ""),
        wire.Capture(9, [], [kernel(0)]),
        wire.Capture(9, [(1, 4)], []),
        wire.Capture(9, [(0, 4)] * 2, [wire.Copy(0, 1, DEEP)]),
        *(
            wire.Capture(9, [(0, 4)], [replace(kernel(0), **change)])
            for change in (
                {"name": "f\0"},
                {"local_size": (SMALL.max_work_group + 1,), "global_size": (SMALL.max_work_group + 1,)},
                {"local_size": (2,)},
                {"local_size": (1, 1)},
                {"global_size": (-1,)},
                {"args": [0, b""]},
                {"args": [0, Symbol(1, "object")]},
                {"program": 1},
            )
        ),
        wire.Recall(1, 1, SIZE, 1, bytes(32)),
        MEET,
        wire.Replay(9, 1, [], {}),
        wire.Forget(4, Failure("HostLost", "")),
    ],
    ids=lambda command: type(command).__name__,
)
def test_a_bad_command_ends_the_session_with_a_reason(rig, command):
    [report] = rig.send(command)
    assert report.reply.failure.kind == "ProtocolError"
    assert rig.send(wire.Read(1, 1, 0, 4)) == []


def test_a_copy_past_its_buffer_is_fatal(rig):
    assert rig.run(wire.Send(0, SIZE + 1, 0, 0))[0].reply.failure.kind == "ProtocolError"


def test_a_client_that_overruns_its_credit_is_stopped(rig):
    rig.run(kernel(0))
    reports = [report for request in range(200) for report in rig.send(wire.Read(request, 1, 0, CHUNK))]
    assert ["overrun its credit" in report.reply.failure.text for report in reports] == [True]


def test_peers_that_were_parted_can_meet_again(rig):
    rig.send(wire.Forget(0, Failure("HostLost", "cut off")))
    assert rig.run(wire.Send(0, 4, 0, 0)) == []
    rig.send(MEET)
    assert kinds(rig.run(wire.Send(0, 4, 0, 0))) == [Chunk]
