"""An engine process, as its supervisor sees it."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import subprocess
from collections.abc import Mapping

import msgspec

from tgd.daemon.control import Offer, Ready, Setup, python_command
from tgd.runtime.address import Address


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
        with contextlib.suppress(BrokenPipeError):  # `listen` will find it dead
            self._input.write(msgspec.json.encode(Setup(str(address), self.key, offers)) + b"\n")

    def listen(self) -> bool:
        """Reads what makes `descriptor` readable. Returns whether the engine is still alive."""
        if line := self._output.readline():
            self.offset = msgspec.json.decode(line, type=Ready).offset
        return bool(line)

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
