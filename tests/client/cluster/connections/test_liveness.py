"""When a client gives up on a host or on a path, driven by hand: no socket and no clock."""

import pytest

from tgd.client.cluster.connections.liveness import ENGINE_PATIENCE, GiveUp, Liveness, Member, Observation, SendCommand
from tgd.runtime.wire.base import Failure
from tgd.runtime.wire.commands import Forget, Hearing, Meet
from tgd.runtime.wire.endpoint import EngineEndpoint

MEMBERS = [Member(name, EngineEndpoint(f"tgd://{name}:7470", 100, bytes(32), None)) for name in "abc"]
KEY, OTHER_KEY, WELL = b"1" * 32, b"2" * 32, Observation(None, 0.0)
DEAD = Failure("HostLost", "a has not answered")


@pytest.fixture
def liveness():
    """Hosts 0 and 1 exchange data, and 2 is by itself."""
    liveness = Liveness(MEMBERS, timeout=10)
    assert list(liveness.introduce(0, 1, KEY)) == [
        SendCommand(0, Meet(1, MEMBERS[1].endpoint, KEY, 10)),
        SendCommand(1, Meet(0, MEMBERS[0].endpoint, KEY, 10)),
    ]
    return liveness


def review(liveness, first=WELL):
    return list(liveness.review([first, WELL, WELL]))


def report_silence(liveness, key=KEY):
    liveness.on_report(0, Hearing(1, key, False))
    liveness.on_report(1, Hearing(0, key, False))


def test_a_lost_host_is_given_up_once_and_only_its_peers_are_told(liveness):
    report_silence(liveness)  # which is not held against the path
    assert review(liveness, Observation(DEAD, 0.0)) == [
        GiveUp(0, DEAD, had_peers=True),
        SendCommand(1, Forget(0, Failure("HostLost", DEAD.text, "lost a"))),
    ]
    assert review(liveness, Observation(DEAD, 1.0)) == []


def test_an_engine_may_be_silent_for_longer_than_its_host(liveness):
    assert review(liveness, Observation(None, 10 + ENGINE_PATIENCE)) == []
    give_up, told = review(liveness, Observation(None, 10.1 + ENGINE_PATIENCE))
    assert give_up.failure.text == "a is up, but this client's engine has stopped answering"
    assert told.command.failure.is_loss


def test_a_path_is_cut_only_while_both_ends_hear_nothing(liveness):
    report_silence(liveness)
    liveness.on_report(1, Hearing(0, KEY, True))
    assert review(liveness) == []
    liveness.on_report(1, Hearing(0, KEY, False))
    first, second = review(liveness)
    assert (first.host, first.command.peer, second.host, second.command.peer) == (0, 1, 1, 0)
    assert "a and b cannot reach each other" in first.command.failure.text
    assert not first.command.failure.is_loss
    assert not liveness.keys


def test_engines_that_are_introduced_again_start_afresh(liveness):
    report_silence(liveness)
    earlier = review(liveness)[0].command.failure
    list(liveness.introduce(1, 0, OTHER_KEY))
    report_silence(liveness, KEY)
    assert review(liveness) == []
    report_silence(liveness, OTHER_KEY)
    assert review(liveness)[0].command.failure.id != earlier.id
