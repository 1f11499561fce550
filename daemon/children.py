"""An engine process, as its supervisor sees it."""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import signal
import subprocess
from collections.abc import Mapping

import msgspec

from tgd.daemon.control import Claim, Granted, Offer, Ready, Setup, Trim, line, python_command
from tgd.runtime.address import Address

_decode = msgspec.json.Decoder(Ready | Claim).decode


class EngineProcess:
    """It starts importing at once, and opens its devices and its socket after `set_up`."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.key = secrets.token_bytes(32)
        self.offset: int | None = None  # once it listens
        self._address: Address | None = None
        self._process = subprocess.Popen(
            python_command("tgd.daemon.engine"),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the supervisor
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self.descriptor = self._output.fileno()

    def set_up(self, address: Address, offers: list[Offer]) -> None:
        self._address = address
        self.tell(Setup(str(address), self.key, offers))

    def tell(self, message: Setup | Granted | Trim) -> None:
        """A frozen engine is not waited for, and `listen` will find a dead one."""
        with contextlib.suppress(BrokenPipeError):
            if select.select([], [self._input], [], 0)[1]:
                self._input.write(line(message))

    def listen(self) -> Ready | Claim | None:
        """Reads what makes `descriptor` readable: a message, or the end of the engine."""
        if not (text := self._output.readline()).endswith(b"\n"):
            return None
        message: Ready | Claim = _decode(text)
        if isinstance(message, Ready):
            self.offset = message.offset
        return message

    def stop(self) -> str:
        """Ends the process if it has not ended, and says how it went."""
        self._process.kill()
        status = self._process.wait()
        self._input.close()
        self._output.close()
        if self._address and self._address.port is None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._address.at_offset(self.pid).location)
        return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
