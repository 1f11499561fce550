"""The compiler's cache on disk."""

import msgspec
import pytest
from support.devices import SMALL

from tgd import Opt, OptOps, Tensor, Variable
from tgd.client.kernels import compiled
from tgd.client.lazy.realize import schedules
from tgd.compiler.kernel.pipeline import compile_kernel


@pytest.fixture
def ast(cluster, monkeypatch, tmp_path):
    rows = Tensor.empty(64, 48).realize()[3 : 3 + Variable("rows", 1, 60).bind(5)]
    [schedule] = schedules([(rows * 2.5).sum(1).uop])
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    return schedule.kernels[0]


def test_a_kernel_is_compiled_once_for_each_device_and_options_unless_its_file_is_damaged(ast, monkeypatch, tmp_path):
    calls = [(SMALL, None), (msgspec.structs.replace(SMALL, vector_width=4), None), (SMALL, [Opt(OptOps.UNROLL, 1, 2)])]
    expected, made = [compile_kernel(ast, *call) for call in calls], []
    monkeypatch.setattr(compiled, "compile_kernel", lambda *args: made.append(args) or compile_kernel(*args))
    for _ in range(2):
        assert [compiled.compile_or_recall(ast, *call) for call in calls] == expected and len(made) == 3
    for path in tmp_path.glob("cache/compiled-1/*/*"):
        path.write_bytes(path.read_bytes().replace(b"float", b"short"))
    assert [compiled.compile_or_recall(ast, *call) for call in calls] == expected and len(made) == 6


def test_a_client_that_cannot_write_its_cache_is_told_and_goes_on(ast, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match=f"cannot write to {tmp_path}.*TGD_HOME"):
        assert compiled.compile_or_recall(ast, SMALL) == compile_kernel(ast, SMALL)
