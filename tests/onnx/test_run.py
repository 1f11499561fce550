"""`tgd run`, as it is typed."""

import json

import numpy as np
import onnx
from support.daemons import assert_refused, run_tgd
from support.onnx_models import WEIGHT, floats, layer


def test_it_writes_the_outputs_and_prints_the_timings(hosts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = layer(), floats(2, 16)
    model.graph.output[0].name = model.graph.node[-1].output[0] = "../head/y"
    onnx.save(model, "a model.onnx")
    np.save("x=1.npy", x)
    np.save("head_y.npy", np.int64([1, 2]))
    command = ("run", "a model.onnx", "--hosts", f"{hosts[0].host}#0,{hosts[1].host}#0", "--input", "x=x=1.npy")
    assert_refused(run_tgd(*command, "--input", "n=head_y.npy"), "head_y.npy is an input")
    assert_refused(run_tgd(*command, "--input", "n=x=1.npy"), "int64[batch]", "float32[2, 16]")
    assert_refused(run_tgd(*command, "--input", "n=a model.onnx"), "a model.onnx", "not a .npy file")
    command += ("--input", "n=head_y.npy", "--output", "out")
    written, timings = run_tgd(*command).stdout.splitlines()
    assert written == "../head/y: float32[2, 8] in out/head_y.npy"
    assert "2 devices, batch split" in timings and " ms" in timings
    np.testing.assert_allclose(np.load("out/head_y.npy"), x @ WEIGHT * [[1], [2]], atol=1e-5)
    report = json.loads(run_tgd(*command, "--json").stdout)
    assert report["outputs"] == {"../head/y": {"file": "out/head_y.npy", "dtype": "float32", "shape": [2, 8]}}
    assert all(report[key] > 0 for key in ("load_s", "first_run_s", "run_s"))
