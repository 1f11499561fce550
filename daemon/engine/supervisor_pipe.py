"""The supervisor, as an engine sees it: at the other end of its standard input and output."""

from __future__ import annotations

import ctypes
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from tgd.daemon.control import Assign, Claim, Granted, Ready, Setup, Trim, Usage
from tgd.runtime.memory_pool import Allowance
from tgd.runtime.processes import claim_stdout, line

_decode = msgspec.json.Decoder(Setup | Assign | Granted | Trim).decode
_PR_SET_PDEATHSIG = 1
_IDLE = 0.1  # seconds. A client that is waiting already comes sooner
_RETRIES, _PAUSE = 10, 0.02  # the time that other engines get to give up their spare memory


class SupervisorPipe:
    def __init__(self) -> None:
        if sys.platform == "linux":  # this ends even an engine that is stopped, or stuck in its driver
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        self.wants_trim = False
        self.on_trim: Callable[[], None] = lambda: None  # called on another thread
        self._output = claim_stdout()
        self._inbox: queue.SimpleQueue[Setup | Assign | Granted] = queue.SimpleQueue()
        threading.Thread(target=self._receive, daemon=True).start()
        setup = self._inbox.get()
        assert isinstance(setup, Setup)
        self.setup = setup

    def await_client(self, if_idle: Callable[[], object]) -> Assign:
        try:
            assignment = self._inbox.get(timeout=_IDLE)
        except queue.Empty:
            if_idle()
            assignment = self._inbox.get()
        assert isinstance(assignment, Assign)
        return assignment

    def send(self, message: Ready | Claim | Usage) -> None:
        os.write(self._output, line(message))

    def claim(self, device: int, total: int) -> Allowance:
        for _ in range(_RETRIES):
            self.send(Claim(device, total))
            granted = self._inbox.get()
            assert isinstance(granted, Granted)
            allowance = granted.allowance
            if not allowance.claimed < total <= self.setup.offers[device].info.memory_total:
                break
            time.sleep(_PAUSE)
        return allowance

    def _receive(self) -> None:
        """The supervisor holds its end open for as long as it lives, and the engine must not outlive it."""
        try:
            for text in sys.stdin.buffer:
                if isinstance(message := _decode(text), Trim):
                    self.wants_trim = True
                    self.on_trim()
                else:
                    self._inbox.put(message)
        finally:
            os._exit(0)  # also at an error: the engine ignores SIGTERM, so nothing else would end it
