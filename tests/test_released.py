"""Today's client and daemon each work with the other half of the first release, and open what it stored."""

import io
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from support.daemons import run_tgd, serving
from support.devices import SMALL
from support.models import save_tiny_model
from support.reference import assert_same

import tgd
from tgd import Opt, OptOps, UOp, dtypes
from tgd.client.kernels.choices import compile_as_chosen
from tgd.compiler.ir.ops import Op, Param

ROOT, RELEASE = Path(__file__).parents[1], "61bf41f"
STORED = Path(__file__).parent / "fixtures" / "0.1.0"
PROGRAM = """
import sys, numpy as np, tgd
from tgd import Tensor
with tgd.connect(*sys.argv[1:]) as cluster:
    a, b = cluster.devices
    x = np.arange(40_000, dtype=np.float32).reshape(200, 200) % 7
    step = tgd.jit(lambda t: (t @ t).to(b).relu().sum(0))
    assert all((step(Tensor(x * n, a)).numpy() == (x @ x).sum(0) * n * n).all() for n in (1, 2, 1))
    assert Tensor(x).shard([a, b], 0).sum().item() == x.sum()
    tgd.save({"x": Tensor(x)}, sys.argv[0] + ".safetensors")
    for group, axis in (([a, b], None), ([b, a], None), ([a, b], 1)):
        loaded = tgd.load(sys.argv[0] + ".safetensors")["x"].shard(group, axis).realize()
        assert all(((loaded + 1).to(device).numpy() == x + 1).all() for device in group)
    count = Tensor([0, 1]).shard([a, b])
    advance = tgd.jit(lambda: count.assign(count + 1).sum())
    assert [advance().item() for _ in range(2)] == [3, 5]
    for device in (a, b):
        y = Tensor([1, 2], device) + 1
        tgd.RawKernel("__kernel void twice(__global int *y) { y[get_global_id(0)] *= 2; }", "twice").launch(2, y)
        device.compile("__kernel void nothing(void) {}", format="opencl-c-1.2")
        assert y.tolist() == [4, 6]
    with tgd.profile(sys.argv[0] + ".json", summary=False):
        step(Tensor(x, a)).numpy()
print(tgd.__file__)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("this clone does not have the release's commit")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


def test_either_client_drives_an_old_and_a_new_daemon_together(released, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # or the working folder would come before the release
    (script := tmp_path / "program.py").write_text(PROGRAM)
    flags = "--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1", "--allow-folder", tmp_path
    with serving(PYTHONPATH=str(released)) as (_, old), serving(*flags) as (_, new):
        for source in (released, ROOT):
            output = subprocess.check_output(
                [sys.executable, script, old, new], env=os.environ | {"PYTHONPATH": str(source)}, text=True
            )
            assert output.startswith(str(source))
            status = run_tgd("status", "--json", "--hosts", f"{old},{new}", PYTHONPATH=str(source))
            assert [len(host["devices"]) for host in json.loads(status.stdout)["hosts"]] == [1, 1]


NAMES = """
import importlib, inspect, msgspec, pkgutil, sys, typer.main, tgd.cli, tgd.runtime.wire as wire
for path in sys.argv[1:]:
    module = importlib.import_module(path)
    for name in module.__all__:
        print(f"{path}:{name}")
        if inspect.isclass(value := getattr(module, name)):
            print(*(f"{path}:{name}.{member}" for member in dir(value) if member[0] != "_"))
for name, command in typer.main.get_command(tgd.cli.app).commands.items():
    print(*(f"{name}/{flag}" for parameter in command.params for flag in parameter.opts))
for module in pkgutil.iter_modules(wire.__path__, "tgd.runtime.wire."):
    for value in vars(importlib.import_module(module.name)).values():
        if isinstance(value, type) and issubclass(value, msgspec.Struct) and (tag := value.__struct_config__.tag):
            print(f"message/{tag}/{len(value.__struct_fields__)}")
"""


def test_each_name_flag_and_message_that_the_release_offered_is_still_there(released):
    """The names are those of each `__all__`, with their members, and those that its docs and examples spell out."""
    sources = [
        path.relative_to(released) for path in released.glob("[ct]*/**/*.py") if "\n__all__ = " in path.read_text()
    ]
    modules = {".".join(("tgd", *path.with_suffix("").parts)).removesuffix(".__init__") for path in sources}
    command = [sys.executable, "-P", "-c", NAMES, *(name.replace("tgd.tgd", "tgd") for name in modules)]
    old, new = (
        set(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}, text=True).split())
        for source in (released, ROOT)
    )
    assert {"tgd:Tensor.relu", "tgd.client.cluster:default_device", "serve/--listen", "message/Door/4"} <= old
    # These two were the client's means to change a node, which is immutable. The release's docs have neither.
    assert {name for name in old - new if not name.endswith(("UOp.settle", "UOp.origin"))} == set()
    texts = [released / "README.md", *released.glob("docs/*.md"), *released.glob("examples/*.py")]
    names = {name for path in texts for name in re.findall(r"(?<![\w./])tgd(?:\.\w+)+", path.read_text())}
    assert {"tgd.onnx.operators", "tgd.models.Generator"} <= names
    for name in names - {"tgd.service"}:
        assert pkgutil.resolve_name(name) is not None


def test_the_results_of_a_search_still_apply(tmp_path, monkeypatch):
    shutil.copytree(STORED / "tuning", tmp_path / "cache" / "tuning")
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    out, each = UOp(Op.PARAM, dtypes.int32, (), Param(0, 60)), UOp.range(60, 0)
    assert compile_as_chosen(out.load(each).store(each).end(each).sink(), SMALL).opts == (Opt(OptOps.UPCAST, 0, 5),)


def test_a_quantised_cache_entry_opens_as_it_is(released, cluster, tmp_path, monkeypatch):
    """An entry names its model's path and time of change, so the release has to write it here."""
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    save_tiny_model(tmp_path, num_hidden_layers=1)
    program = "import sys, tgd.models.quantizing as q; q.quantized([q.Path(sys.argv[1])], 'q4_0', lambda _: 1)"
    command = [sys.executable, "-P", "-c", program, tmp_path / "model.safetensors"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(released)}, check=True)
    [entry] = (tmp_path / "cache").glob("*/*")
    inode, expected = entry.stat().st_ino, tgd.load(entry)["lm_head.weight.codes"].numpy()
    assert_same(tgd.models.load(tmp_path, cluster.devices[:1], quantize="q4_0").head.codes, expected, 0, 0)
    assert entry.stat().st_ino == inode


def test_a_models_parts_take_and_give_tensors(cluster, tmp_path):
    from tgd.models.decoder import Cache, attend

    reference, tokens = save_tiny_model(tmp_path, num_hidden_layers=1), [[5, 6, 7]]
    model = tgd.models.load(tmp_path, cluster.devices[:1])
    final, expected = model.norm(model.hidden(tgd.Tensor(tokens))), reference.model(torch.tensor(tokens))[0]
    assert_same(final, expected, atol=1e-4)
    assert_same(model.blocks[0].query(final), reference.model.layers[0].self_attn.q_proj(expected), atol=1e-4)
    assert isinstance(model.new_caches(4)[0], Cache)
    assert attend(*[tgd.Tensor.ones(1, 1, 1, 2)] * 3, 0, None).tolist() == [[[1, 1]]]


def test_a_quantised_model_takes_its_saved_state(cluster, tmp_path):
    save_tiny_model(tmp_path, num_hidden_layers=1, intermediate_size=32)
    model, state = (
        tgd.models.load(tmp_path, cluster.devices[:1], quantize="q4_0"),
        tgd.load(STORED / "q4_0.safetensors"),
    )
    tgd.nn.state.load_state_dict(model, state)
    assert tgd.nn.state.get_state_dict(model).keys() == state.keys() - {"unpacked"}
    assert_same(model.head.unpack(), state["unpacked"], 0, 0)


@pytest.mark.parametrize("name", ["adam", "trainer"])
def test_a_checkpoint_goes_on_as_it_did(cluster, name):
    """The second has the optimizer as a part of the model. The numbers are those of the release's own next step."""
    model = {"w": tgd.Tensor([9.0, 9.0]), "h": tgd.Tensor([9.0, 9.0], dtype="bfloat16")}
    optimizer = tgd.nn.optim.Adam(model.values())
    model["h"].grad = model["h"].ones_like()
    optimizer.step()  # of which the load must leave nothing
    targets = (model, optimizer) if name == "adam" else ({"model": model, "adam": optimizer},)
    tgd.nn.load_checkpoint(STORED / f"{name}.safetensors", *targets)
    optimizer.zero_grad()
    (model["w"] * model["h"].float()).sum().backward()
    optimizer.step()
    assert_same(model["w"], torch.tensor([0.3355684, -2.7510123]))
    assert model["h"].float().tolist() == [-0.232421875, 4.75]
