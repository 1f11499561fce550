"""What is particular to the CUDA back end. `make test-cuda` runs it, on a card or on the stand-in."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from support.daemons import assert_refused, run_tgd, serving

import tgd
from tgd import Tensor, Variable
from tgd.runtime.backends.discovery import discover

ON_LOOPBACK = "--listen", "127.0.0.1:0", "--insecure"
stand_in_only = pytest.mark.skipif("stand-in" not in os.environ.get("LD_LIBRARY_PATH", ""), reason="needs the stand-in")


def kernel(body, parameters="int *x"):
    return tgd.RawKernel(f'extern "C" __global__ void own({parameters}) {{ {body} }}', "own", language="cuda")


def test_kernels_by_hand_in_either_language(cluster):
    assert cluster.devices[0].backend == "cuda"
    x = Tensor([1, 2, 3, 4])
    kernel("x[blockIdx.x * blockDim.x + threadIdx.x] *= by;", "int *x, short by").launch(
        4, x, np.int16(3), local_size=2
    )
    tgd.RawKernel("__kernel void add(__global int *x) { x[get_global_id(0)] += 1; }", "add").launch(4, x)
    assert (x * 2).tolist() == [8, 14, 20, 26]


def test_small_integers_keep_their_sign(cluster):
    assert (Tensor(np.int8([-100, 5])).int() * 2).tolist() == [-200, 10]


def test_a_failed_build_and_a_wrong_launch_cost_nothing(cluster):
    x = Tensor([1, 2])
    with pytest.raises(tgd.CompileError, match="no_such_name"):
        kernel("x[0] = no_such_name;").launch(1, x)
    with pytest.raises(tgd.CompileError, match='extern "C"'):
        tgd.RawKernel("__global__ void own(int *x) {}", "own", "cuda").launch(1, x)
    with pytest.raises(tgd.DeviceError, match=r"arguments of \[8, 4\] bytes, not \[8, 8\]"):
        kernel("", "int *x, float y").launch(1, x, np.float64(1))
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("body", "status"), [("x[1l << 40] = 1;", "ILLEGAL_ADDRESS"), ("*(int *)((char *)x + x[0]) = 1;", "MISALIGNED")]
)
def test_a_faulting_kernel_costs_only_its_own_client(body, status):
    with serving(*ON_LOOPBACK) as (_, address), tgd.connect(address):
        kept = Tensor([1, 2]).realize()
        with tgd.connect(address), pytest.raises(tgd.DeviceError, match=status):
            kernel(body).launch(1, x := Tensor([1, 2]))
            x.numpy()
        assert (kept + 1).tolist() == [2, 3]


def test_one_graph_spans_cards_and_other_back_ends():
    with (
        serving(*ON_LOOPBACK, "--devices", "0,0") as (_, cards),
        serving(TGD_BACKEND="opencl") as (_, opencl),
        serving(TGD_BACKEND="cpu") as (_, cpu),
        tgd.connect(cards, opencl, cpu) as cluster,
    ):
        assert [device.backend for device in cluster.devices] == ["cuda", "cuda", "opencl", "cpu"]
        step = tgd.jit(lambda x: (x.shard(cluster.devices, 0) * 2).sum(0).to(cluster.devices[1]) + 1)
        for x in np.arange(3 * 8 * 5, dtype=np.float32).reshape(3, 8, 5):
            np.testing.assert_array_equal(step(Tensor(x)).numpy(), 2 * x.sum(0) + 1)


@stand_in_only
def test_a_replay_with_new_addresses_and_variables_only_updates_its_graph(tmp_path):
    step, rows = tgd.jit(lambda x, n: ((x[:n] + 1).contiguous() * 2).contiguous().sum(1)), Variable("rows", 0, 6)
    with serving(*ON_LOOPBACK, STAND_IN_CALLS=str(calls := tmp_path / "calls")) as (_, address), tgd.connect(address):
        inputs = [(x := np.full((6, 3), n, np.int32), Tensor(x).realize()) for n in (1, 6, 0, 3, 5, 2)]
        for at, (x, tensor) in enumerate(inputs):
            calls.write_text("" if at == 2 else calls.read_text())
            np.testing.assert_array_equal(step(tensor, rows.bind(n := x[0, 0])).numpy(), 2 * (x[:n] + 1).sum(1))
    counts = Counter(calls.read_text().split())
    assert [counts[name] for name in ("cuGraphLaunch", "cuGraphCreate", "cuLaunchKernel")] == [4, 0, 0]


@stand_in_only
def test_visible_devices_are_honoured_and_two_cards_copy_to_each_other_even_if_the_direct_way_garbles():
    assert_refused(run_tgd("serve", *ON_LOOPBACK, CUDA_VISIBLE_DEVICES=""), "no driver lists one")
    with (
        serving(*ON_LOOPBACK, CUDA_VISIBLE_DEVICES="1,0", STAND_IN_REFUSES="peers") as (_, address),
        tgd.connect(address) as cluster,
    ):
        assert [device.name for device in cluster.devices] == ["Stand-in 1", "Stand-in 0"]
        assert ((Tensor([1, 2]) * 2).to(cluster.devices[1]) + 1).tolist() == [3, 5]


@stand_in_only
@pytest.mark.parametrize(("refused", "builds"), [("", 0), ("cuGraphExecChildGraphNodeSetParams", 3)])
def test_a_product_in_a_graph_follows_its_operands_even_if_the_driver_refuses_the_update(tmp_path, refused, builds):
    step, arrays = tgd.jit(lambda x: (x @ x).relu().sum(0)), np.random.default_rng(0).integers(-3, 4, (5, 128, 128))
    settings = {"STAND_IN_CALLS": str(calls := tmp_path / "calls"), "STAND_IN_REFUSES": refused}
    with serving(*ON_LOOPBACK, **settings) as (_, address), tgd.connect(address):
        for at, tensor in enumerate([Tensor(x, dtype="float32").realize() for x in arrays]):
            calls.write_text("" if at == 2 else calls.read_text())
            np.testing.assert_array_equal(step(tensor).numpy(), (arrays[at] @ arrays[at]).clip(0).sum(0))
    counts = Counter(calls.read_text().split())
    assert [counts[name] for name in ("cuGraphLaunch", "cuGraphCreate", "cuLaunchKernel")] == [3, builds, 0]


@stand_in_only
def test_a_graph_that_is_rebuilt_after_a_profile_has_the_addresses_of_its_own_replay(tmp_path):
    step = tgd.jit(lambda x, y: (x @ x).sum(0) + (y * 2).contiguous())
    with (
        serving(*ON_LOOPBACK, STAND_IN_REFUSES="cuGraphExecChildGraphNodeSetParams") as (_, address),
        tgd.connect(address),
    ):
        xs, ys = ([Tensor(np.full(shape, n, np.float32)).realize() for n in (1, 2)] for shape in ((128, 128), 128))
        for _ in range(3):
            step(xs[0], ys[0]).numpy()
        with tgd.profile(tmp_path / "trace.json"):
            step(xs[0], ys[1]).numpy()
        assert set(step(xs[1], ys[0]).tolist()) == {4 * 128 * 128 + 2}


def test_running_out_of_memory_is_the_usual_error(cluster):
    with pytest.raises(tgd.OutOfMemory, match="cannot hold"):
        (Tensor([1.0]).expand(cluster.devices[0].memory_total // 4 + 1) + 1).realize()[0].item()
    assert (Tensor([1]) + 1).item() == 2


# It has PoCL's device pass for the first card.
AS_NVIDIA = """
import msgspec
from tgd.runtime.backends.opencl import platforms
describe = platforms._describe
platforms._describe = lambda handle: msgspec.structs.replace(describe(handle), kind="gpu", compute_capability=80)
"""
# The stand-in needs the bindings itself, so they are hidden once it has them.
WITHOUT_EXTRA = """
import sys, support.stand_in.entry
sys.modules["cuda.bindings"] = None
"""


@stand_in_only
@pytest.mark.parametrize(
    ("trouble", "backend", "reason"),
    [
        ("", "cuda", ""),
        ("cuGraphLaunch", "opencl", "failed at cuGraphLaunch"),
        ("cublasLtMatmul", "opencl", "failed at cublasLtMatmul"),
        ("no extra", "opencl", "pip install 'tgd[cuda13]'"),
    ],
)
def test_a_card_is_offered_once_and_through_opencl_if_cuda_fails(tmp_path, monkeypatch, trouble, backend, reason):
    (tmp_path / "sitecustomize.py").write_text(AS_NVIDIA)
    if trouble == "no extra":
        (tmp_path / "sitecustomize.py").write_text(AS_NVIDIA + WITHOUT_EXTRA)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_REFUSES", trouble)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("TGD_BACKEND")
    found = discover("auto")
    assert [(offer.info.kind, offer.info.backend) for offer in found.offers] == [("gpu", backend)]
    assert [reason in problem for problem in found.problems] == [True] * bool(trouble)
    if trouble == "no extra":
        program = "import tgd; print(tgd.Tensor([1]).device.backend)"
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert (done.stdout, done.stderr.count(reason)) == ("opencl\n", 1)


@stand_in_only
def test_the_stand_in_is_strict():
    script = """
from cuda.bindings import driver as cu
def status(result): print(result[0].name.removeprefix("CUDA_ERROR_"))
status(cu.cuMemAlloc(8))
cu.cuInit(0)
status(cu.cuMemAlloc(8))
first, second = (cu.cuDevicePrimaryCtxRetain(cu.cuDeviceGet(n)[1])[1] for n in (0, 1))
cu.cuCtxSetCurrent(first)
memory, host, stream = cu.cuMemAlloc(8)[1], cu.cuMemHostAlloc(16, 0)[1], cu.cuStreamCreate(1)[1]
status(cu.cuMemcpyHtoDAsync(memory, host, 9, stream))
cu.cuMemFree(memory)
status(cu.cuMemcpyHtoDAsync(memory, host, 8, stream))
cu.cuCtxSetCurrent(second)
status(cu.cuStreamSynchronize(stream))
stream, modes = cu.cuStreamCreate(1)[1], cu.CUstreamCaptureMode
status(cu.cuStreamEndCapture(stream))
for mode in modes.CU_STREAM_CAPTURE_MODE_GLOBAL, modes.CU_STREAM_CAPTURE_MODE_RELAXED:
    cu.cuStreamBeginCapture(stream, mode)
    status(cu.cuMemAlloc(8))
    status(cu.cuStreamEndCapture(stream))
"""
    statuses = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert statuses[:5] == ["NOT_INITIALIZED", "INVALID_CONTEXT", "INVALID_VALUE", "INVALID_VALUE", "INVALID_HANDLE"]
    captures = [
        "ILLEGAL_STATE",
        "STREAM_CAPTURE_UNSUPPORTED",
        "STREAM_CAPTURE_INVALIDATED",
        "CUDA_SUCCESS",
        "CUDA_SUCCESS",
    ]
    assert statuses[5:] == captures
