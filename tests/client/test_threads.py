"""Two clusters in two threads don't meet, and a program's worker threads follow its main thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemons import python

import tgd
from tgd import Tensor
from tgd.client.kernels.choices import FEATURES, WATCHERS
from tgd.client.lazy import plans


@pytest.fixture(scope="module")
def elsewhere():
    """Runs a function in a thread that has a cluster of its own."""
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(tgd.local).result()
        yield lambda function: pool.submit(function).result(60)
        pool.submit(other.close).result()


def in_worker(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


def draw():
    return Tensor.rand(1).item()


def test_a_compile_holds_up_no_other_cluster(cluster, elsewhere, monkeypatch):
    compile_schedule, results = plans.compile_schedule, []

    def work():
        x = Tensor([1.0])
        x += 1
        return x.item(), tgd.jit(lambda x: x + 1)(x).item()

    def waiting_for_the_other(*args):
        if threading.current_thread() is threading.main_thread():
            results.append(elsewhere(work))
        return compile_schedule(*args)

    scheduled = Tensor([1.0]) + 1
    cluster.run(scheduled.schedule())
    monkeypatch.setattr(plans, "compile_schedule", waiting_for_the_other)
    (Tensor([1] * 977) + 1).schedule()
    assert results == [(2, 3)] and scheduled.item() == 2


def test_settings_reach_workers_but_not_a_thread_with_its_own_cluster(cluster, elsewhere):
    def settings():
        return FEATURES.get().images, len(WATCHERS.get())

    def opted_in():
        with tgd.opt_in(images=True):
            return settings(), in_worker(settings)

    with tgd.opt_in(images=True), tgd.tune(progress=False):
        assert [settings(), in_worker(settings), elsewhere(settings)] == [(True, 1), (True, 1), (False, 0)]
    assert elsewhere(opted_in) == ((True, 0), (False, 0))


def test_a_recording_has_the_compiles_of_workers_but_not_of_another_cluster(cluster, elsewhere):
    def compile_one():
        (Tensor([1] * 983) + 1).schedule()

    with tgd.record_rewrites() as recording:
        elsewhere(compile_one)
        assert not recording.calls
        in_worker(compile_one)
        assert recording.calls


def test_a_seed_in_a_thread_with_its_own_cluster_reaches_no_other(cluster, elsewhere):
    Tensor.manual_seed(5)
    expected = [draw(), draw()]
    Tensor.manual_seed(5)
    ours = [draw()]
    elsewhere(lambda: Tensor.manual_seed(5))
    theirs = [elsewhere(draw)]
    assert [*ours, in_worker(draw)] == [*theirs, elsewhere(draw)] == expected


def test_a_seed_reaches_the_threads_that_share_a_cluster(cluster):
    Tensor.manual_seed(5)
    expected = draw()
    with ThreadPoolExecutor(1) as pool:
        Tensor.manual_seed(1)
        pool.submit(Tensor.manual_seed, 5).result()
        assert draw() == expected
        Tensor.manual_seed(5)
        assert pool.submit(draw).result() == expected
        pool.submit(Tensor.manual_seed, 5).result()
        in_worker(lambda: Tensor.manual_seed(1))
        assert pool.submit(draw).result() == expected


IN_A_THREAD = """
import tgd
from concurrent.futures import ThreadPoolExecutor
from tgd.client.kernels.choices import FEATURES
from tgd.client.lazy.seeds import random_state

def in_worker(function):
    return ThreadPoolExecutor(1).submit(function).result()

def program():
    with tgd.local(), tgd.opt_in(images=True):
        tgd.Tensor.manual_seed(5)
        print(in_worker(lambda: (random_state().seed, FEATURES.get().images)))

in_worker(program)
"""


def test_the_workers_of_a_program_that_runs_in_a_thread_follow_that_thread():
    assert python(IN_A_THREAD).communicate()[0] == "(5, True)\n"
