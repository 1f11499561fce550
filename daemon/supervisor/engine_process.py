"""An engine process, as its supervisor sees it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Callable

import msgspec

from tgd.daemon.control import Assign, Claim, Granted, Ready, Setup, Trim, Usage
from tgd.runtime.address import Address
from tgd.runtime.keys.tokens import new_secret
from tgd.runtime.processes import engine_environment, line, python_command

_decode = msgspec.json.Decoder(Ready | Claim | Usage).decode


class EngineProcess:
    """It starts importing at once, and opens its devices and its socket after `set_up`."""

    def __init__(self) -> None:
        self.ticket = new_secret()
        self.offset: int | None = None  # once it listens
        self.usage = Usage([], 0, 0, 0, 0, False)
        self.on_ready: Callable[[], None] = lambda: None
        self.on_end: Callable[[str], None] = lambda how: None
        self._socket_path: str | None = None
        self._process = subprocess.Popen(
            python_command("tgd.daemon.engine.server"),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=engine_environment(),
            start_new_session=True,  # Ctrl-C is for the supervisor
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self.descriptor = self._output.fileno()

    def set_up(self, setup: Setup) -> EngineProcess:
        if (address := Address.parse(setup.address)).port is None:
            self._socket_path = address.at_offset(self.pid).location
        self.send(msgspec.structs.replace(setup, ticket=self.ticket))
        return self

    def send(self, message: Setup | Assign | Granted | Trim) -> None:
        """A frozen engine is not waited for, and `receive` will find a dead one."""
        with contextlib.suppress(BrokenPipeError):
            room = select.poll()
            room.register(self._input, select.POLLOUT)
            if room.poll(0):
                self._input.write(line(message))

    def receive(self) -> Ready | Claim | Usage | None:
        """Reads what makes `descriptor` readable: a message, or the end of the engine."""
        if not (text := self._output.readline()).endswith(b"\n"):
            return None
        message: Ready | Claim | Usage = _decode(text)
        if isinstance(message, Ready):
            self.offset = message.offset
        elif isinstance(message, Usage):
            self.usage = message
        return message

    @property
    def is_stopped(self) -> bool:
        """As by SIGSTOP. Python on macOS cannot tell before 3.13."""
        with contextlib.suppress(ChildProcessError, AttributeError):
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

    def kill(self) -> None:
        """With any compiler that its back end has started. It is not waited for: a GPU can take long to let go."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> str:
        """Ends the process if it has not ended, and says how it went."""
        self.kill()
        status = self._process.wait()
        self._input.close()
        self._output.close()
        if self._socket_path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._socket_path)
        return (signal.strsignal(-status) or f"signal {-status}").lower() if status < 0 else f"exit status {status}"
