"""A program's signal handlers use the cluster, wherever in tgd the signal lands."""

import faulthandler
import os
import signal
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.daemons import family, python

import tgd
from tgd import Tensor, nn
from tgd.client.cluster.connections.signals import uninterrupted


@pytest.fixture
def on_signal():
    def unwatched(handler):
        """Or under `signalled` each handler would bring on many more."""
        watch = sys.getprofile()
        sys.setprofile(None)
        handler()
        sys.setprofile(watch)

    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: unwatched(handler))
    signal.signal(signal.SIGUSR1, before)


def signalled(work, every):
    """Runs `work`, with a signal at every so many calls and returns, also of functions in C."""
    count = 0

    def watch(frame, event, arg):
        nonlocal count
        if (count := count + 1) % every == 0:
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(watch)
    try:
        return work()
    finally:
        sys.setprofile(None)


def saver(tensors, path, saved):
    def save():
        tgd.save(tensors, path)
        saved.append(load_file(path))

    return save


@pytest.mark.parametrize("wrap", [tgd.jit, lambda step: step], ids=["jit", "eager"])
def test_a_handler_saves_whole_steps_and_training_goes_on_unchanged(hosts, tmp_path, on_signal, wrap):
    weights = {name: Tensor(np.zeros(3, "f4"), device) for name, device in zip("ab", hosts)}
    optimizer, saved = nn.optim.SGD(weights.values(), lr=1.0), []

    @wrap
    def step():
        optimizer.zero_grad()
        loss = -(weights["a"] + weights["b"].to(hosts[0])).sum()
        loss.backward()
        optimizer.step()
        return loss

    on_signal(saver(weights, tmp_path / "state.safetensors", saved))
    losses = signalled(lambda: [step().item() for _ in range(6)], every=97)
    assert losses == [0, -6, -12, -18, -24, -30]
    assert all((state["a"] == state["b"]).all() for state in saved)
    assert {state["a"][0] for state in saved} >= {0, 1, 2, 3, 4, 5}


def test_a_handler_that_computes_a_value_leaves_a_backward_pass_whole(cluster, on_signal):
    for every in (41, 97, 211):
        weight = Tensor([1.0, 2.0], requires_grad=True)
        hidden = weight * weight
        on_signal(hidden.realize)
        signalled((hidden * hidden).sum().backward, every)
        assert weight.grad.tolist() == [4, 32]


def test_a_handler_is_no_part_of_a_capture(cluster, on_signal):
    count, seen = Tensor([1]), []
    on_signal(lambda: seen.append(count.item()))

    @tgd.jit
    def step():
        count.assign(count + 1)
        os.kill(os.getpid(), signal.SIGUSR1)

    step()
    assert (seen, count.item()) == ([1], 2)


def handlers():
    return [signal.getsignal(number) for number in range(1, 32)]


def test_between_operations_the_handlers_are_the_programs_own(on_signal):
    on_signal(print)
    own = handlers()
    with tgd.local():
        assert handlers() == own
        step = tgd.jit(lambda x: x + 1)
        for _ in range(2):
            result = step(Tensor([1]))
            assert handlers() == own
            assert (result.item(), handlers()) == (2, own)
        with pytest.raises(ZeroDivisionError):
            tgd.jit(lambda: 1 / 0)()
        assert handlers() == own
    assert handlers() == own


def test_a_native_handler_in_front_of_the_programs_stays(on_signal, tmp_path):
    calls = []
    on_signal(lambda: calls.append(1))
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            with uninterrupted:
                signal.raise_signal(signal.SIGUSR1)
                assert not calls
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert ((tmp_path / "stacks").read_text().count("most recent call first"), calls) == (2, [1, 1])


def test_a_handler_that_raises_at_any_point_of_a_section_leaves_no_trace(on_signal):
    def section():
        with uninterrupted:
            inside.append(1)
            inside.pop()

    inside = []
    on_signal(lambda: 1 / 0)
    own, raised = handlers(), 0
    for at in range(1, 40):
        try:
            signalled(section, at)
        except ZeroDivisionError:
            raised += 1
        assert (inside, uninterrupted.depth, handlers()) == ([], 0, own)
    assert raised > 10


def test_a_handler_that_a_handler_sets_is_deferred_too_and_stays(on_signal):
    calls = []
    second = lambda *_: calls.append(1)  # noqa: E731
    on_signal(lambda: signal.signal(signal.SIGUSR1, second))
    with uninterrupted:
        signal.raise_signal(signal.SIGUSR1)
        uninterrupted.let_through()
        signal.raise_signal(signal.SIGUSR1)
        assert not calls
    assert (calls, signal.getsignal(signal.SIGUSR1)) == ([1], second)


def test_handlers_are_swapped_once_for_a_replay_and_not_for_each_poll_of_a_read(cluster):
    def swaps(work):
        calls = []
        sys.setprofile(lambda frame, event, function: event == "c_call" and calls.append(function))
        try:
            work()
        finally:
            sys.setprofile(None)
        return calls.count(signal._signal.signal) / sum(map(callable, handlers())) / 2

    x, step = Tensor([1]).realize(), tgd.jit(lambda x: x + 1)
    result = step(x)
    assert swaps(lambda: x + 1) == 0
    assert swaps(lambda: step(x)) == 1
    assert swaps(result.item) <= 2


UNTOUCHED = """
import atexit, builtins, gc, logging, os, signal, sys, threading, warnings
import numpy  # which adds warnings filters of its own

def state():
    return {
        "handlers": [signal.getsignal(number) for number in range(1, 32)],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "environment": dict(os.environ),
        "logging": (logging.root.level, logging.root.handlers[:], logging.getLoggerClass()),
        "warnings": (warnings.filters[:], warnings.formatwarning, warnings.showwarning),
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.gettrace(), sys.getprofile()),
        "imports": (sys.path[:], sys.meta_path[:], builtins.__import__),
        "limits": (sys.getrecursionlimit(), sys.getswitchinterval(), gc.get_threshold(), gc.isenabled()),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "threads": threading.enumerate(),
    }

signal.signal(signal.SIGTERM, print)
before = state()
import tgd.cli
from tgd import *
print([name for name, value in state().items() if value != before[name]])
"""


def test_importing_tgd_changes_nothing_of_the_process():
    assert python(UNTOUCHED).communicate()[0] == "[]\n"


def test_a_signal_to_every_process_of_a_job_leaves_time_to_save(tmp_path):
    """Slurm sends it so, and systemd by default."""
    before = set(family(os.getpid()))
    with tgd.local():
        state = {"w": Tensor([1, 2]).realize()}
        for process in set(family(os.getpid())) - before:
            for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP):
                process.send_signal(number)
        time.sleep(2.5)  # a shared daemon would take this pause for the end of the work
        tgd.save(state, tmp_path / "state.safetensors")
    assert load_file(tmp_path / "state.safetensors")["w"].tolist() == [1, 2]
