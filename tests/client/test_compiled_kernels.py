"""The compiler's cache on disk."""

import msgspec
import pytest
from support.devices import SMALL

from tgd import Cluster, Opt, OptOps, Tensor, Variable
from tgd.client.kernels import compile_cache
from tgd.client.lazy import plans
from tgd.client.lazy.realize import schedules
from tgd.compiler.kernel.pipeline import compile_kernel
from tgd.compiler.schedule.compile import compile_schedule


@pytest.fixture
def ast(cluster, monkeypatch, tmp_path):
    rows = Tensor.empty(64, 48).realize()[3 : 3 + Variable("rows", 1, 60).bind(5)]
    [schedule] = schedules([(rows * 2.5).sum(1).uop])
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    return schedule.kernels[0]


def test_a_kernel_is_compiled_once_for_each_device_and_options_unless_its_file_is_damaged(ast, monkeypatch, tmp_path):
    calls = [(SMALL, None), (msgspec.structs.replace(SMALL, vector_width=4), None), (SMALL, [Opt(OptOps.UNROLL, 1, 2)])]
    expected, made = [compile_kernel(ast, *call) for call in calls], []
    monkeypatch.setattr(compile_cache, "compile_kernel", lambda *args: made.append(args) or compile_kernel(*args))
    for _ in range(2):
        assert [compile_cache.compile_cached(ast, *call) for call in calls] == expected and len(made) == 3
    for path in tmp_path.glob("cache/compiled-1/*/*"):
        path.write_bytes(path.read_bytes().replace(b"float", b"short"))
    assert [compile_cache.compile_cached(ast, *call) for call in calls] == expected and len(made) == 6


def test_a_client_that_cannot_write_its_cache_is_told_and_goes_on(ast, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match=f"cannot write to {tmp_path}.*TGD_HOME"):
        assert compile_cache.compile_cached(ast, SMALL) == compile_kernel(ast, SMALL)


def test_a_large_schedule_is_compiled_once_for_any_devices_that_are_alike(hosts, monkeypatch, tmp_path):
    def run(first, second, step):
        x = Tensor([[1.0, 2.0], [3.0, 4.0]], first)[: Variable("rows", 1, 2).bind(2)]
        for _ in range(400):
            x = (x + step).contiguous()
        return x.to(second)[1].sum().item()

    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    monkeypatch.setattr(Cluster.of(hosts[0]), "_kernel_version", 0)
    made = []
    monkeypatch.setattr(plans, "compile_schedule", lambda *args: made.append(args) or compile_schedule(*args))
    neighbour = Cluster.of(hosts[0]).devices[1]
    calls = [(hosts[0], hosts[1], 2), (hosts[2], hosts[0], 3), (hosts[0], neighbour, 4)]
    assert [(run(*call), len(made)) for call in calls] == [(1607, 1), (2407, 1), (3207, 2)]
