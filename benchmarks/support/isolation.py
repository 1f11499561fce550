"""Runs a benchmark in a process of its own, so that its crash, its threads and its memory touch no other."""

import importlib
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from unittest import mock

from benchmarks.support.harness import Result
from benchmarks.support.machine import HUGE_PAGES


class Failure(Exception):
    """A benchmark ended early. Its process has printed the traceback."""


def results_of(module: str, arguments: Sequence[str], has_huge_pages: bool) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_measure, args=(module, arguments, sender), name=module)
    with sender, mock.patch.dict(os.environ, HUGE_PAGES if has_huge_pages else {}):
        process.start()
    reason = None
    with receiver:
        while True:
            try:
                message = receiver.recv()
            except EOFError:
                break
            if isinstance(message, Result):
                yield message
            else:
                reason = message
    process.join()
    if process.exitcode:
        raise Failure(reason or f"its process ended with status {process.exitcode}")


def _measure(module: str, arguments: Sequence[str], sender: Connection) -> None:
    # A daemon that outlived a crash would otherwise hold the pipe open.
    os.set_inheritable(sender.fileno(), False)
    # The C library has read these by now, and tgd's daemons are to run with their own defaults.
    for name in HUGE_PAGES:
        os.environ.pop(name, None)
    try:
        for result in importlib.import_module(module).measure(*arguments):
            sender.send(result)
    except (Exception, SystemExit) as error:
        sender.send(" ".join(f"{type(error).__name__} {error}".split())[:300])
        raise
