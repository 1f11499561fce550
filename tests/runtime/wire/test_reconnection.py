"""When to dial again, driven by hand: no socket and no clock."""

from tgd.runtime.wire.reconnection import ChannelTimers, Heartbeat, attempt_life

STEP = 1 / 8  # seconds, which add up exactly


def moments(timers, is_due, seconds):
    """The times within the next seconds at which something is due."""
    found = []
    for step in range(1, int(seconds / STEP) + 1):
        timers.tick(STEP)
        found += [step * STEP] * bool(is_due())
    return found


def test_a_supervisor_that_answers_is_sent_heartbeats_and_never_dialled_again():
    heartbeat = Heartbeat(timeout=1)

    def exchange():
        assert not (heartbeat.take_dial(0.5) or heartbeat.has_timed_out)
        if is_sent := heartbeat.take_send(0.5):
            heartbeat.on_answer()
        return is_sent

    assert moments(heartbeat, exchange, 2) == [0.125, 0.625, 1.125, 1.625]


def test_a_silent_supervisor_is_dialled_each_round_until_the_timeout():
    heartbeat = Heartbeat(timeout=2)
    assert moments(heartbeat, lambda: heartbeat.take_dial(0.25), 1.5) == [0.75, 1, 1.25, 1.5]
    assert moments(heartbeat, lambda: heartbeat.has_timed_out, 0.5) == [0.5]


def test_a_silent_channel_first_asks_and_then_dials_at_its_interval():
    timers = ChannelTimers(timeout=4)
    assert moments(timers, lambda: timers.is_quiet, 0.5) == [0.375, 0.5]
    assert moments(timers, lambda: timers.is_overdue and timers.take_dial(), 3) == [0.625, 1.625, 2.625]
    timers.on_switch()
    assert (timers.is_overdue, timers.silence) == (False, 3.5)
    timers.on_message()
    assert (timers.is_quiet, timers.attempts) == (False, 0)


def test_few_attempts_are_open_at_once_and_some_have_long():
    lives = [attempt_life(number, 1) for number in range(1000)]
    assert max(sum(at + life > now for at, life in enumerate(lives[: now + 1])) for now in range(0, 1000, 7)) <= 16
    assert max(lives[1:65]) == 256
