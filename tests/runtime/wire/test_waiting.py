from types import SimpleNamespace

import pytest

from tgd.runtime.wire import waiting

SHORT, LONG = 3e-4, 0.02


@pytest.fixture
def polled(monkeypatch):
    """Waits so many seconds of a made-up clock, and gives how many of them went on polling."""
    waiter, clock = waiting.Waiter(), SimpleNamespace(now=0.0)
    monkeypatch.setattr(waiting, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def wait(seconds, at_least=0.0):
        due, looks = clock.now + seconds, []

        def look():
            looks.append(1e-5)
            clock.now += 1e-5
            return clock.now >= due

        def sleep():
            clock.now = due
            return True

        assert waiter.wait(look, sleep, at_least)
        return pytest.approx(sum(looks), abs=2e-5)

    return wait


def test_a_thread_polls_only_while_its_waits_keep_being_short(polled):
    waits = [SHORT, SHORT, SHORT, SHORT, LONG, LONG, SHORT, SHORT, LONG]
    assert list(map(polled, waits)) == [0, 0, 0, SHORT, 1.5e-3, 0, 0, 0, 0]


def test_it_polls_for_as_long_as_it_is_asked_to(polled):
    assert polled(LONG, at_least=SHORT) == SHORT
