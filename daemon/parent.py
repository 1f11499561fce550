"""The supervisor, as an engine sees it: at the other end of its standard input and output."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from tgd.daemon.control import Claim, Granted, Ready, Setup, Trim, claim_stdout, line
from tgd.runtime.pool import Allowance

_decode = msgspec.json.Decoder(Setup | Granted | Trim).decode
_RETRIES, _PAUSE = 10, 0.02  # the time that other engines get to give up their spare memory


class Parent:
    def __init__(self) -> None:
        self.on_trim: Callable[[], None] = lambda: None  # called on another thread
        self._channel = claim_stdout()
        self._inbox: queue.SimpleQueue[Setup | Granted] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        setup = self._inbox.get()
        assert isinstance(setup, Setup)
        self.setup = setup

    def tell(self, message: Ready | Claim) -> None:
        os.write(self._channel, line(message))

    def claim(self, device: int, total: int) -> Allowance:
        for _ in range(_RETRIES):
            self.tell(Claim(device, total))
            granted = self._inbox.get()
            assert isinstance(granted, Granted)
            allowance = granted.allowance
            if not allowance.claimed < total <= self.setup.offers[device].info.memory_total:
                break
            time.sleep(_PAUSE)
        return allowance

    def _listen(self) -> None:
        """The supervisor holds its end open for as long as it lives, and the engine must not outlive it."""
        for text in sys.stdin.buffer:
            if isinstance(message := _decode(text), Trim):
                self.on_trim()
            else:
                self._inbox.put(message)
        os._exit(0)
