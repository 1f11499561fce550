"""Writes recordings of the compiler's work: of a block, or of the whole program."""

from __future__ import annotations

import atexit
import contextlib
import inspect
import json
import linecache
import os
import sys
import textwrap
import tokenize
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tgd.client.cluster.thread_setting import ThreadSetting
from tgd.compiler import tracking
from tgd.compiler.recording import Place, Recording, RuleInfo
from tgd.runtime.files.atomic import naming

RECORDING: ThreadSetting[tracking.RecordingBuilder | None] = ThreadSetting("recording", None)


@contextlib.contextmanager
def record_rewrites(path: str | os.PathLike[str] | None = None) -> Iterator[Recording]:
    """Records what is compiled in the block, and what `track_rewrites` functions do, for `tgd viz`.

    It records the calling thread, and the compiles of its workers: the threads that use its cluster as their default.
    The file is written even if the block raises.
    """
    target = None if path is None else _writable(Path(path))
    builder = tracking.RecordingBuilder()
    with RECORDING.set_to(builder), tracking.recording_into(builder):
        try:
            yield builder.recording
        finally:
            if target:
                _write(builder.recording, target)


def record_program(path: Path) -> None:
    """Records until this process exits. One that compiles nothing, such as `tgd viz`, leaves the file alone."""
    del os.environ["TGD_VIZ"]  # or the daemons that it starts would load the compiler
    try:
        target = _writable(path)
    except OSError as error:
        sys.exit(f"tgd: TGD_VIZ: {error}")
    recording, process = tracking.record_all_threads(), os.getpid()

    @atexit.register
    def finish() -> None:
        if recording.calls and os.getpid() == process:
            _write(recording, target)


def _writable(path: Path) -> Path:
    """Fails now, rather than after the work."""
    path = path.expanduser().absolute()
    if path.is_dir():
        raise IsADirectoryError(f"cannot write a recording to {path}, which is a folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write a recording to {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"cannot write a recording to {path}: permission denied")
    return path


def _write(recording: Recording, path: Path) -> None:
    rules = [RuleInfo(rule.place, _source(rule.place)) for rule in recording.rules]
    whole = msgspec.to_builtins(msgspec.structs.replace(recording, rules=rules))
    # Unlike msgspec's encoder, this one takes the lone surrogates of a file name that is not UTF-8.
    text = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
    with naming(path):
        path.write_text(text, "utf-8", "replace")


def _source(place: Place) -> str:
    lines = linecache.getlines(place.file)[place.line - 1 :]
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        return textwrap.dedent("".join(inspect.getblock(lines)))
    return "".join(lines[:1])
