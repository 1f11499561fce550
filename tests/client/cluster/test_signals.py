"""A program's signal handlers use the cluster, wherever in tgd the signal lands."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.daemons import family

import tgd
from tgd import Tensor, nn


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


def test_a_program_gets_its_handlers_back(on_signal):
    on_signal(print)
    handler = signal.getsignal(signal.SIGUSR1)
    with tgd.local():
        Tensor([1])
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_a_signal_to_every_process_of_a_job_leaves_time_to_save(tmp_path):
    """Slurm sends it so, and systemd by default."""
    before = set(family(os.getpid()))
    with tgd.local():
        state = {"w": Tensor([1, 2]).realize()}
        for process in set(family(os.getpid())) - before:
            process.send_signal(signal.SIGUSR1)
            process.terminate()
        time.sleep(2.5)  # a shared daemon would take this pause for the end of the work
        tgd.save(state, tmp_path / "state.safetensors")
    assert load_file(tmp_path / "state.safetensors")["w"].tolist() == [1, 2]
