"""Kernels in a GPU's shapes, run on the CPU under a GPU's limits. NVIDIA's are assembled too, which needs no GPU."""

import contextlib
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from support.devices import as_gpu, compiling_with, gpu_shaped, source_of
from support.fuzz import Graph
from support.reference import assert_same, floats
from support.tensor_cores import emulated

import tgd
from tgd import KernelOptError, Opt, OptOps, Tensor, export_cuda, opt_in
from tgd.client.kernels.choices import allowed
from tgd.compiler.kernel.pipeline import compile_kernel
from tgd.compiler.kernel.tensor_cores import TENSOR_CORES


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr or result.stdout


def conv(x, w):
    return x.conv2d(w, padding=1) if isinstance(x, Tensor) else torch.conv2d(x, w, padding=1)


SHAPED = {  # the function, its inputs, its work-group, and what is in its last kernel
    "elementwise": (lambda x, y: x * y + 1, [(64, 64), (64, 64)], 256, r"\*\(__global float4 \*\)\(data0"),
    "matmul": (lambda a, b: a @ b, [(128, 64), (64, 128)], 256, r"(?s)__local float.*__local float.*const float4"),
    "ragged matmul": (lambda a, b: a @ b.T, [(70, 50), (90, 50)], 256, r"__local float"),
    "convolution": (conv, [(2, 8, 12, 12), (16, 8, 3, 3)], 12, r"__local float"),
    "rows": (lambda x: x.sum(1), [(10, 1024)], 256, r"(?s)const float4.*barrier.*barrier.*if \("),
    "columns": (lambda x: x.sum(0), [(300, 64)], 256, r"barrier"),
    "two stages": (lambda x: x.mean(), [(1 << 18,)], 128, r"barrier"),
    "softmax": (lambda x: x.softmax(-1), [(6, 1000)], 128, r"(?s)barrier.*\*\(__global float4 \*\)\(data0"),
    "five axes": (lambda x: x.permute(4, 2, 0, 3, 1) + 1, [(2, 3, 4, 5, 6)], None, r"get_(group|local)_id\(2\)"),
}


def test_the_shapes_that_a_gpu_gets(cluster):
    arrays = {name: [floats(*shape) for shape in case[1]] for name, case in SHAPED.items()}
    with compiling_with(cluster.devices[0], gpu_shaped):
        results = {name: case[0](*map(Tensor, arrays[name])) for name, case in SHAPED.items()}
        for name, (_, _, group, pattern) in SHAPED.items():
            item = results[name].schedule()[-1]
            assert re.search(pattern, source_of(item)) and group in (np.prod(item.local_size), None), name
    with compiling_with(cluster.devices[0], gpu_shaped):
        Tensor.realize(*results.values())
    for name, case in SHAPED.items():
        assert_same(results[name], case[0](*map(torch.tensor, arrays[name])), atol=1e-4, label=name)


def test_no_outer_dimension_has_more_groups_than_nvidia_launches(cluster):
    with compiling_with(cluster.devices[0], lambda ast, info: compile_kernel(ast, as_gpu(info), ())):
        x = floats(3, 70_000)
        [item] = (result := Tensor(x).T + 1).schedule()
        assert item.global_size == (x.size,)
        assert_same(result, x.T + 1)


@pytest.mark.parametrize(
    ("opts", "reason"),
    [
        ([("UPCAST", 7, 2)], "no axis 7"),
        ([("UNROLL", 0, 2)], "axis 0 is GLOBAL"),
        ([("LOCAL", 0, 1000)], "amount from 2 to 128"),
        ([("UPCAST", 0, 128)], "too many times"),
        ([("LOCAL", 0, 32), ("LOCAL", 1, 32)], "past the limits"),
        ([("LOCAL", 0, 16), ("LOCAL", 1, 16), ("STAGE", 2, 512)], "of local memory"),
        ([("GROUP", 2, 4), ("GROUPTOP", 2, 4)], "inside another"),
        ([("TC", 2, 0)], "has no tensor core for float32"),
        ([("LOCAL", 0, 2), ("TC", 2, 0)], "has to come before"),
        ([("UPCAST", 0, 2.0)], "two ints"),
    ],
)
def test_an_option_that_does_not_apply_says_why(cluster, opts, reason):
    def policy(ast, info):
        return compile_kernel(ast, as_gpu(info), [Opt(OptOps[op], *rest) for op, *rest in opts])

    with compiling_with(cluster.devices[0], policy), pytest.raises(KernelOptError, match=reason):
        (Tensor.empty(128, 512) @ Tensor.empty(512, 96)).schedule()


def test_a_shared_reduction_can_be_staged_and_its_neighbour_cannot(cluster):
    a, b, c = floats(20, 100), floats(100, 12), floats(100, 12)

    def policy(*more):
        opts = [("UPCAST", 1, 2), ("LOCAL", 1, 4), ("LOCAL", 0, 8), ("GROUP", 2, 4), *more]
        return lambda ast, info: compile_kernel(ast, as_gpu(info), [Opt(OptOps[op], *rest) for op, *rest in opts])

    with compiling_with(cluster.devices[0], policy(("STAGE", 2, 8))):
        assert_same(Tensor(a) @ Tensor(b), a @ b)
    with (
        compiling_with(cluster.devices[0], policy(("STAGE", 3, 8))),
        pytest.raises(KernelOptError, match="has one too"),
    ):
        ((Tensor(a) @ Tensor(b)) * (Tensor(a) @ Tensor(c))).schedule()


def test_padding_a_reduction_masks_with_its_identity(cluster):
    x = floats(3, 13, low=0.5, high=1.5)
    ours = [(-Tensor(x)).max(1), Tensor(x).min(1), Tensor(x).prod(1), Tensor(x).exp().sum(1), (Tensor(x) > 0).all(1)]
    with compiling_with(cluster.devices[0], lambda ast, info: compile_kernel(ast, info, [Opt(OptOps.PADTO, 1, 8)])):
        Tensor.realize(*ours)
    for result, expected in zip(ours, [(-x).max(1), x.min(1), x.prod(1), np.exp(x).sum(1), (x > 0).all(1)]):
        assert_same(result, expected)


def nvidia(info, capability=80):
    return msgspec.structs.replace(as_gpu(info), compute_capability=capability)


def exact(*shape):
    """Numbers that every type holds, and that float32 adds up without rounding."""
    return np.round(floats(*shape) * 4) / 4


@pytest.mark.parametrize("core", TENSOR_CORES, ids=lambda core: f"{core.name} {core.operands}")
def test_each_fragment_layout_against_an_emulation(cluster, core):
    a, b, more = exact(37, 45), exact(45, 21), [Opt(OptOps.UPCAST, 1, 3), Opt(OptOps.LOCAL, 0, 2)]

    def policy(ast, info):
        kernel = compile_kernel(ast, nvidia(info), [Opt(OptOps.TC, 2, core.depth), *more])
        assert f"{core.name}.row.col.f32.{core.operands}" in "".join(kernel.function.prelude)
        return emulated(kernel)

    left, right = (Tensor(array, dtype=core.dtype) for array in (a, b))
    with compiling_with(cluster.devices[0], policy):
        assert_same(left.dot(right, "float32").relu(), (a @ b).clip(0), 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_any_options_after_tensor_cores(cluster, seed):
    pick, (a, b) = random.Random(seed), (exact(70, 50), exact(50, 44))

    def policy(ast, info):
        opts = [Opt(OptOps.TC, 2, 0)]
        kernel = compile_kernel(ast, nvidia(info), opts)
        for _ in range(12):
            opt = Opt(pick.choice(list(OptOps)), pick.randrange(3), pick.choice([1, 2, 2, 3]))
            with contextlib.suppress(KernelOptError):
                if len((tried := compile_kernel(ast, nvidia(info), [*kernel.opts, opt])).function.source) < 30_000:
                    kernel = tried
        return emulated(kernel)

    with compiling_with(cluster.devices[0], policy):
        assert_same(Tensor(a, dtype="float16").dot(Tensor(b, dtype="float16"), "float32"), a @ b, 0, 0)


def test_the_heuristics_use_tensor_cores_for_products_and_convolutions(cluster):
    q, k, x, w = exact(2, 64, 32), exact(2, 48, 32), exact(1, 16, 3, 16), exact(16, 16, 3, 3)
    results = (
        Tensor(q, dtype="float16").dot(Tensor(k, dtype="float16").transpose(1, 2), "float32"),
        conv(Tensor(x), Tensor(w)),
    )
    with compiling_with(cluster.devices[0], lambda ast, info: emulated(compile_kernel(ast, nvidia(info)))):
        assert all("mma_" in source_of(item) for item in Tensor.schedule(*results))
        Tensor.realize(*results)
    assert_same(results[0], q @ k.transpose(0, 2, 1), 0, 0)
    assert_same(results[1], conv(torch.tensor(x), torch.tensor(w)))


def test_tensor_cores_are_opt_in(cluster):
    sources = []

    def policy(ast, info):
        sources.append(compile_kernel(ast, allowed(ast, nvidia(info))).function.source)
        return compile_kernel(ast, info)

    with compiling_with(cluster.devices[0], policy):
        (Tensor.empty(64, 64) @ Tensor.empty(64, 64)).schedule()
        with opt_in(tensor_cores=True):
            (Tensor.empty(64, 64) @ Tensor.empty(64, 64)).schedule()
    assert ["mma_" in source for source in sources] == [False, True]


# NVIDIA's driver has these, and clang alone does not.
BUILT_INS = """
#define select(a, b, mask) ((mask) ? (b) : (a))
#define get_group_id(n) (n == 0 ? __nvvm_read_ptx_sreg_ctaid_x() : n == 1 ? __nvvm_read_ptx_sreg_ctaid_y() : 0)
#define get_local_id(n) (n == 0 ? __nvvm_read_ptx_sreg_tid_x() : n == 1 ? __nvvm_read_ptx_sreg_tid_y() : 0)
"""


@needs("clang", "ptxas")
@pytest.mark.parametrize("core", TENSOR_CORES, ids=lambda core: f"{core.name} {core.operands}")
def test_inline_ptx_assembles_for_the_oldest_gpu_that_has_it(cluster, tmp_path, core):
    def policy(ast, info):
        return compile_kernel(ast, nvidia(info, core.capability), [Opt(OptOps.TC, 2, core.depth)])

    with compiling_with(cluster.devices[0], policy):
        [item] = (
            Tensor.empty(64, 64, dtype=core.dtype).dot(Tensor.empty(64, 64, dtype=core.dtype), "float32").schedule()
        )
    (source := tmp_path / "kernel.cl").write_text(BUILT_INS + item.program.source)
    ptx, gpu = tmp_path / "kernel.ptx", f"sm_{core.capability}"
    target = ["-target", "nvptx64-nvidia-nvcl", f"-march={gpu}", *["-Xclang", "-target-feature", "-Xclang", "+ptx70"]]
    run("clang", *target, "-cl-std=CL1.2", "-Xclang", "-finclude-default-header", "-O2", "-S", source, "-o", ptx)
    assert f"mma.sync.aligned.{core.name}" in ptx.read_text()
    run("ptxas", f"-arch={gpu}", ptx, "-o", tmp_path / "kernel.cubin")


@needs("nvcc")
def test_exported_cuda_compiles(cluster, tmp_path):
    x, n = Tensor(floats(64, 64)), tgd.Variable("n", 1, 64).bind(9)
    whole = (x * 100).long()
    tensors = [
        *(case[0](*(Tensor.empty(shape) for shape in case[1])) for case in SHAPED.values()),
        *(Graph(seed).tensor for seed in range(10)),
        *(x.cast(dtype).contiguous() @ x.cast(dtype).contiguous() for dtype in ("float16", "bfloat16", "float64")),
        (x.sign() ** x).erf().atan2(x.fmod(3)).expm1().round().maximum(np.nan)[:n],
        ((whole // whole.T) << 3).cast("uint8").maximum(3).short() * -whole.cast("int8") + x.bitcast("int32"),
        (x > 0).contiguous().any(0),
        Tensor.randn(64).sort()[1],
    ]
    (source := tmp_path / "kernels.cu").write_text(text := export_cuda(*tensors, compute_capability=80))
    assert all(word in text for word in ("__shared__", "__syncthreads", "vec<float, 4>", "mma.sync", "<<<dim3("))
    run("nvcc", "-arch=sm_80", "-cubin", source, "-o", tmp_path / "kernels.cubin")


@pytest.fixture
def opencl(request):
    """The default cluster, with a driver that has images."""
    if request.config.getoption("device"):
        yield request.getfixturevalue("cluster")
    else:
        with tgd.local(backend="opencl") as cluster:
            yield cluster


@pytest.mark.parametrize("policy", [compile_kernel, gpu_shaped])
def test_images_give_what_buffers_give(opencl, policy):
    a, b, odd = floats(80, 64), floats(64, 128), floats(7, 3)
    a[0, :3] = np.nan, np.inf, -0.0

    def compute():
        part = Tensor(a)
        part[16:32] = 2 * Tensor(b).T[:16]
        return [(Tensor(a) @ Tensor(b)).relu() * 2, Tensor(a) * 3 + 1, Tensor(odd) + 1, part]

    with compiling_with(opencl.devices[0], policy):
        Tensor.realize(*(expected := compute()))
        assert "image2d_t" not in compute()[1].schedule()[0].program.source
        with opt_in(images=True):
            kinds = [re.findall(r"(\w+)_only image2d_t", source_of(t.schedule()[0])) for t in compute()[1:3]]
            assert kinds == [["__write", "__read"], []]
            for _ in range(3):  # a graph is run in another way from its second replay on
                Tensor.realize(*(results := compute()))
                for result, wanted in zip(results, expected):
                    assert_same(result, wanted, 0, 0)


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_the_tensor_tests_pass_with_the_gpus_heuristics():
    tests = Path(__file__).parents[1]
    files = [
        "client/tensor",
        *(f"client/test_{name}.py" for name in ("autograd", "variables", "random", "programs")),
        "nn/test_layers.py",
    ]
    run(sys.executable, "-m", "pytest", "-q", "--as-gpu", *(tests / file for file in files))
