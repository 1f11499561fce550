"""The rules for when to dial again and when to give up. They do no I/O and read no clock: `tick` tells them the time.

TCP backs off for seconds in a black hole, and never returns to a connection that a NAT has forgotten. So the end that
hears nothing opens new connections beside the old one, and keeps the first that answers.
"""

from __future__ import annotations

TICK = 0.1  # seconds between the calls of `tick` that these rules expect
ROUND = 0.25  # seconds between attempts to reach a supervisor


def attempt_life(number: int, interval: float) -> float:
    """Seconds for a connection to answer. Few are open at once, and yet some have time for a handshake from afar."""
    return 4 * interval * min(number & -number or 64, 64)


class Heartbeat:
    """The timers of a connection to a supervisor, which is sent one message over and over."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._silence = self._until_send = self._until_dial = 0.0
        self._rounds = 0  # since the last answer

    @property
    def has_timed_out(self) -> bool:
        return self._silence >= self._timeout

    @property
    def attempt_life(self) -> float:
        """For a connection that is dialled now, or has just answered."""
        return attempt_life(self._rounds, ROUND)

    def tick(self, elapsed: float) -> None:
        self._silence += elapsed
        self._until_send -= elapsed
        self._until_dial -= elapsed

    def on_answer(self) -> None:
        self._silence, self._rounds = 0.0, 0

    def on_dial(self) -> None:
        """A new connection is sent the message at once."""
        self._until_send = 0.0

    def take_dial(self, interval: float) -> bool:
        """Whether to dial now, which is once a round after two messages have gone unanswered."""
        if is_due := self._silence > 2.5 * interval and self._until_dial <= 0:
            self._until_dial = ROUND
            self._rounds += 1
        return is_due

    def take_send(self, interval: float) -> bool:
        """Whether to send the message now."""
        if is_due := self._until_send <= 0:
            self._until_send = interval
        return is_due


class ChannelTimers:
    """The timers of one end of a channel."""

    def __init__(self, timeout: float) -> None:
        self.interval = min(1.0, max(timeout / 4, 3 * TICK))  # seconds between attempts
        self.silence = 0.0
        self.attempts = 0  # since the last message
        self._waited = 0.0  # since the last message or the last change of connection
        self._until_dial = self._until_upkeep = 0.0

    @property
    def is_quiet(self) -> bool:
        """Whether to ask the other end for an acknowledgement."""
        return self.silence > self.interval / 3

    @property
    def is_overdue(self) -> bool:
        """Whether the connection in use has been silent for so long that any other would be better."""
        return self._waited > self.interval

    def tick(self, elapsed: float) -> bool:
        """Returns whether it is time to acknowledge, to hang up and to knock. It may be called far more often."""
        self.silence += elapsed
        self._waited += elapsed
        self._until_dial -= elapsed
        self._until_upkeep -= elapsed
        if is_due := self._until_upkeep <= 0:
            self._until_upkeep = TICK / 2
        return is_due

    def on_message(self) -> None:
        self.silence = self._waited = self.attempts = 0

    def on_switch(self) -> None:
        """A new connection gets a whole interval. The silence goes on until a message has come over it."""
        self._waited = 0.0

    def take_dial(self) -> float | None:
        """For an end with no working connection: how long those that it dials now may take, or None for not yet."""
        if self._until_dial > 0:
            return None
        self._until_dial = self.interval
        self.attempts += 1
        return attempt_life(self.attempts - 1, self.interval)
