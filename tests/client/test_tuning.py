"""The search, on a real device. No test counts on a timing: the heuristics are made bad, so that much can beat them."""

import json
import time

import msgspec
import numpy as np
import pytest
from support.devices import SMALL
from support.reference import assert_same, floats

import tgd
from tgd import Opt, OptOps, Tensor, UOp, tune
from tgd.client.cluster.registry import registry
from tgd.client.kernels import trial, tuning, tuning_cache
from tgd.client.kernels.choices import WATCHERS
from tgd.compiler import Op
from tgd.compiler.ir.ops import Param
from tgd.compiler.kernel import pipeline
from tgd.compiler.search import Timed, beam_search

A, B = floats(48, 64), floats(64, 80)


@pytest.fixture(autouse=True)
def home(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    monkeypatch.setattr(pipeline, "choose_opts", lambda loops, info: [])
    restart()
    yield tmp_path
    restart()


@pytest.fixture
def more_options_are_faster(monkeypatch):
    """The kernels still run, and the search ends after two batches."""
    real, batches = trial.Trial.time, []

    def search(ast, info, start, measure, has_time):
        batches.clear()
        return beam_search(
            ast, info, start, lambda batch: batches.append(1) or measure(batch), lambda: len(batches) < 2
        )

    monkeypatch.setattr(trial.Trial, "time", lambda self, kernel: real(self, kernel) and 1 / (1 + len(kernel.opts)))
    monkeypatch.setattr(tuning, "beam_search", search)
    monkeypatch.setattr("tgd.compiler.search._BATCH", 2)


def restart():
    """As in a new process, nothing is known but what is on disk."""
    tuning_cache._loaded.clear()
    for cluster in registry.all():
        cluster._kernel_version += 1


def name_of_kernel():
    return (Tensor(A) @ Tensor(B)).schedule()[0].name


def test_winners_serve_captured_graphs_and_later_runs(home, more_options_are_faster):
    n, plain = tgd.Variable("n", 1, 47), name_of_kernel()
    a, b, function = Tensor(A), Tensor(B), tgd.jit(lambda a, b, n: a[1:][:n] @ b * 3)
    with tune(200) as report:
        for count in (5, 40):
            function(a, b, n.bind(count))
        (a @ b).realize()
    assert [(found.name, found.launches) for found in report] == [("reduce_n47_80_64", 2), ("reduce_48_80_64", 1)]
    assert all(found.opts and found.after < found.before and found.tried for found in report)
    used = []
    with WATCHERS.set_to((lambda schedule, values: used.append(schedule.items[0].name),)):
        assert_same(function(a, b, n.bind(9)), A[1:10] @ B * 3, atol=1e-4)
    tuned = name_of_kernel()
    assert_same(a @ b, A @ B, atol=1e-4)
    restart()
    assert name_of_kernel() == tuned != plain
    with tune(200) as report:
        (a @ b).realize()
    assert report == []

    [path] = home.glob("cache/tuning/*")
    saved = json.loads(path.read_text())
    assert (saved["version"], saved["device"], saved["driver"]) == (1, a.device.info.name, a.device.info.driver)
    stale = {key: entry | {"opts": [["UPCAST", 99, 2]]} for key, entry in saved["kernels"].items()}
    for text in (
        "",
        "\0\xff[[",
        path.read_text()[:-9],
        json.dumps(saved | {"version": 2}),
        json.dumps(saved | {"kernels": stale}),
    ):
        path.write_text(text)
        restart()
        assert name_of_kernel() == plain
    with WATCHERS.set_to((lambda schedule, values: used.append(schedule.items[0].name),)):
        function(a, b, n.bind(9))
    assert used[0] != used[1]


def test_a_fast_kernel_that_is_wrong_does_not_win(more_options_are_faster, monkeypatch):
    def compile_wrongly(*args):
        kernel = pipeline.compile_kernel(*args)
        return kernel._replace(function=kernel.function._replace(source=kernel.function.source.replace("0.0f", "0.1f")))

    monkeypatch.setattr("tgd.compiler.search.compile_kernel", compile_wrongly)
    with tune(200) as report:
        (Tensor(A) @ Tensor(B)).realize()
    assert [(found.opts, found.tried) for found in report] == [((), 4)]


def test_it_stops_when_its_time_is_up_and_goes_on_without_a_folder_to_write_to(home):
    (home / "cache").write_text("not a folder")
    start = time.monotonic()
    with pytest.warns(UserWarning, match="cannot save"), tune(0.01) as report:
        (Tensor(A) @ Tensor(B)).realize()
    assert [found.tried for found in report] == [0] and time.monotonic() - start < 60


def test_winners_belong_to_a_kernel_a_model_and_a_driver():
    def kernel(size):
        return UOp(Op.PARAM, tgd.dtypes.int32, (), Param(0, size)).load(0).store(1).sink()

    tuning_cache.save(kernel(1), SMALL, winner := tuning_cache.TuningResult("one", [("UPCAST", 0, 2)], 2.0))
    tuning_cache.save(kernel(2), SMALL, tuning_cache.TuningResult("two", None, 1.0))
    restart()
    assert tuning_cache.find(kernel(1), msgspec.structs.replace(SMALL, memory_total=1)) == winner
    assert tuning_cache.find(kernel(3), SMALL) is None
    assert not any(
        tuning_cache.find(kernel(1), msgspec.structs.replace(SMALL, **{f: "other"})) for f in ("name", "driver")
    )


def test_a_damaged_winner_is_forgotten_alone(home):
    one, two = (UOp(Op.PARAM, tgd.dtypes.int32, (), Param(0, size)).load(0).store(1).sink() for size in (1, 2))
    tuning_cache.save(one, SMALL, tuning_cache.TuningResult("one", [("UPCAST", 0, 2)], 2.0))
    tuning_cache.save(two, SMALL, sound := tuning_cache.TuningResult("two", [("UPCAST", 0, 4)], 2))
    [path] = home.glob("cache/tuning/*")
    path.write_text(path.read_text().replace("0,2]", "0,8]"))
    restart()
    assert (tuning_cache.find(one, SMALL), tuning_cache.find(two, SMALL)) == (None, sound)


def test_the_beam_finds_the_best_of_a_known_landscape():
    out, i = UOp(Op.PARAM, tgd.dtypes.float32, (), Param(0, 64)), UOp.range(64, 0)
    ast = out.load(i).store(1).end(i).sink()

    def cost(kernel):
        return (
            abs(np.log2(np.prod([opt.amount for opt in kernel.opts if opt.op is OptOps.UPCAST])) - 5)
            + len(kernel.opts) / 8
        )

    plain = pipeline.compile_kernel(ast, SMALL, ())
    best, *_ = beam_search(ast, SMALL, Timed(cost(plain), plain), lambda batch: list(map(cost, batch)), lambda: True)
    assert best.kernel.opts == (Opt(OptOps.UPCAST, 0, 32),)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_a_budget_is_a_positive_number(seconds):
    with pytest.raises(ValueError, match="positive number of seconds"), tune(seconds):
        pass


def test_a_budget_that_is_no_number_is_named():
    with pytest.raises(TypeError, match="a number of seconds, not 'x'"), tune("x"):
        pass
