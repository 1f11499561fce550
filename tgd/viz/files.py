"""Reads the files that the page shows, and checks all that it relies on."""

from __future__ import annotations

import codecs
import gzip
import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from tgd.client.profiling.trace import VERSION as TRACE_VERSION
from tgd.compiler import recording
from tgd.runtime.errors import FormatError
from tgd.viz import traces

_MAX_BYTES = 500 << 20  # a browser holds no longer string
_CUT = "is cut short: was it still being written, or copied in part?"
_HOW = "Make one with tgd.profile(FILE), `tgd generate --profile FILE` or TGD_VIZ=FILE."


class _Version(Struct):
    version: int


class _Header(Struct):
    tgd: _Version | None = None
    tgd_recording: int | None = None
    traceEvents: Raw = Raw()


def read(path: Path) -> bytes:
    """The JSON of a trace or a recording, gzipped or not. Anything else is a FormatError that says what the file is."""
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(_MAX_BYTES + 1)
    except EOFError:
        raise FormatError(f"{path} {_CUT}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    try:
        return _checked(data)
    except FormatError as error:
        raise FormatError(f"{path} {error}") from None
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    except msgspec.DecodeError as error:
        # A cut within a number is reported as a bad number.
        is_cut = "truncated" in str(error) or not data.rstrip().endswith(b"}")
        problem = _CUT if is_cut else f"is damaged: {error}"
        raise FormatError(f"{path} {problem}") from None


def _checked(data: bytes) -> bytes:
    if len(data) > _MAX_BYTES:
        raise FormatError(f"is over {_MAX_BYTES >> 20} MiB, which is too much for a browser: record a shorter run")
    if not (data := data.removeprefix(codecs.BOM_UTF8).strip()):
        raise FormatError("is empty")
    header = msgspec.json.decode(data, type=_Header) if data.startswith(b"{") else _Header()
    if header.tgd:
        _check_version("trace", header.tgd.version, TRACE_VERSION)
        data = traces.checked(data, header.traceEvents)
    elif header.tgd_recording is not None:
        _check_version("recording", header.tgd_recording, recording.VERSION)
        _check_references(msgspec.json.decode(data, type=recording.Recording))
    elif len(header.traceEvents):
        raise FormatError("is a Chrome trace that tgd did not write: Perfetto opens those")
    else:
        raise FormatError(f"is neither a trace nor a recording of tgd's. {_HOW}")
    return data


def _check_version(kind: str, found: int, known: int) -> None:
    if found != known:
        raise FormatError(f"is a {kind} of version {found}, and this tgd reads version {known}: upgrade tgd")


def _check_references(whole: recording.Recording) -> None:
    """Each group of positions has a bound. Since those among nodes, calls and items point back, none is a cycle."""
    groups: list[tuple[Sequence[int | None], int]] = []
    groups += [(node.src, at) for at, node in enumerate(whole.nodes)]
    for at, call in enumerate(whole.calls):
        groups += [([call.parent], at), *((form.roots, len(whole.nodes)) for form in call.forms)]
        groups += [(item.needs, position) for position, item in enumerate(call.items or ())]
        for rewrite in call.rewrites:
            pairs = [(rewrite.before, rewrite.after), *rewrite.reused, *((s.before, s.after) for s in rewrite.steps)]
            groups.append((list(itertools.chain(*pairs)), len(whole.nodes)))
            groups.append(([step.rule for step in rewrite.steps], len(whole.rules)))
    if any(number is not None and not 0 <= number < bound for numbers, bound in groups for number in numbers):
        raise FormatError("is damaged: it refers to something that it does not hold")
