"""`tgd run`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.daemons import assert_refused, run_tgd
from support.onnx_models import WEIGHT, floats, layer

from tgd.cli.run import run

MODEL, X = Path("a model.onnx"), floats(2, 16)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = layer()
    model.graph.output[0].name = model.graph.node[-1].output[0] = "../head/y"
    onnx.save(model, MODEL)
    np.save("x=1.npy", X)
    np.save("head_y.npy", np.int64([1, 2]))


def test_it_writes_the_outputs_and_prints_the_timings(hosts, capsys):
    inputs, where = ["x=x=1.npy", "n=head_y.npy"], f"{hosts[0]},{hosts[1]}"
    result = run_tgd("run", MODEL, "--hosts", where, "--input", inputs[0], "--input", inputs[1], "--output", "out")
    written, timings = result.stdout.splitlines()
    assert written == "../head/y: float32[2, 8] in out/head_y.npy"
    assert "2 devices, batch split" in timings and " ms" in timings
    np.testing.assert_allclose(np.load("out/head_y.npy"), X @ WEIGHT * [[1], [2]], atol=1e-5)
    run(MODEL, inputs, Path("out"), hosts=where, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["outputs"] == {"../head/y": {"file": "out/head_y.npy", "dtype": "float32", "shape": [2, 8]}}
    assert all(report[key] > 0 for key in ("load_s", "first_run_s", "run_s"))


def test_a_wrong_input_is_named():
    assert_refused(
        run_tgd("run", MODEL, "--input", "x=x=1.npy", "--input", "n=x=1.npy"), "int64[batch]", "float32[2, 16]"
    )
    Path("short.npy").write_bytes(Path("head_y.npy").read_bytes()[:-1])
    Path("open.npy").write_bytes(Path("head_y.npy").read_bytes().replace(b"}", b"{"))
    np.save("objects.npy", np.array([1, None]))
    for option, words in [
        ("n=head_y.npy", "head_y.npy is an input, and an output would replace it"),
        ("head_y.npy", "NAME=FILE.npy.*inputs are x, n"),
        ("x=head_y.npy", "'x' is given twice"),
        *(
            (f"n={name}", f"{name} is damaged, or not a .npy")
            for name in (MODEL, "short.npy", "open.npy", "objects.npy")
        ),
    ]:
        with pytest.raises(ValueError, match=words):
            run(MODEL, ["x=x=1.npy", option], local=1)
