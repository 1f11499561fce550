"""Kernels written in the IR, taken through the passes with various options, and run on a real device."""

import random

import msgspec
import numpy as np
import pytest
from support.devices import SMALL
from support.reference import assert_same, floats

from tgd import AxisType, CompileError, ExecItem, KernelInfo, KernelOptError, Opt, OptOps, UOp, Variable, dtypes
from tgd.compiler import Op
from tgd.compiler.heuristics import choose_opts
from tgd.compiler.ir.ops import ARITHMETIC, TENSOR_OPS, Param
from tgd.compiler.ir.uop import toposort
from tgd.compiler.kernel.pipeline import compile_kernel, passes
from tgd.compiler.kernel.ranges import tidy_ranges
from tgd.compiler.render.printer import program_source
from tgd.runtime.items import Symbol

ROWS, INNER, COLUMNS = 11, 21, 18
A, B, OLD = floats(ROWS, INNER), floats(INNER, COLUMNS), floats(ROWS, COLUMNS)
N, USED = Variable("n", 1, ROWS), 7
out, a, b = (UOp(Op.PARAM, dtypes.float32, (), Param(at, array.size)) for at, array in enumerate((OLD, A, B)))
i, j = UOp.range(ROWS, 0), UOp.range(COLUMNS, 1)
k, m = UOp.range(INNER, 2, AxisType.REDUCE), UOp.range(COLUMNS, 3, AxisType.REDUCE)


def product(row, column):
    return (a.load(row * INNER + k) * b.load(k * COLUMNS + column)).reduce(k)


def cell(row, column):
    return out.load(row * COLUMNS + column)


def two_stores():
    half = UOp.range(COLUMNS // 2, 1)
    value = product(i, half)
    return cell(i, half).store(value).group(cell(i, half + COLUMNS // 2).store(-value)).end(i, half)


some, along = UOp.range(N, 0), UOp.range(COLUMNS, 1, AxisType.LOOP)
C = A @ B
KERNELS = {
    "matmul": (cell(i, j).store(product(i, j)).end(i, j), C),
    "in place": (cell(i, j).store(cell(i, j) + product(i, j)).end(i, j), OLD + C),
    "some rows": (cell(some, j).store(product(some, j)).end(some, j), np.concatenate([C[:USED], OLD[USED:]])),
    "nested reductions": (
        cell(i, along).store(product(i, m).reduce(m, op=Op.MAX) - b.load(along)).end(i, along),
        C.max(1, keepdims=True) - B[0],
    ),
    "masked": (
        cell(i, j).store((b.load(j) > 0).where(a.load(i * INNER + j - 2, j >= 2), 5.0)).end(i, j),
        np.where(B[0] > 0, np.pad(A, ((0, 0), (2, 0)))[:, :COLUMNS], np.float32(5)),
    ),
    "two stores": (two_stores(), np.concatenate([C[:, :9], -C[:, :9]], 1)),
}


def run_all(cluster, kernels):
    """The output of each compiled kernel, built as one program."""
    device = cluster.devices[0]
    program = device.compile(program_source([kernel.function for kernel in kernels]))
    results = []
    for kernel in kernels:
        buffers = [device.alloc(array.nbytes) for array in (OLD, A, B)]
        for buffer, array in zip(buffers, (OLD, A, B)):
            buffer.write(array)
        args = [
            buffers[node.arg.position] if node.op is Op.PARAM else Symbol(node.to_expr(), dtype.name)
            for node, dtype in kernel.parameters
        ]
        sizes = {"global_size": kernel.global_size, "local_size": kernel.local_size}
        cluster.run([ExecItem.kernel(program, kernel.function.name, args, **sizes).bind({}, {"n": USED})])
        results.append(np.frombuffer(buffers[0].read(), np.float32).reshape(OLD.shape))
    return results


def check_random_options(cluster, name, count):
    ast, expected = KERNELS[name]
    pick, kernels = random.Random(name), {}
    while len(kernels) < count:
        opts = ()
        for _ in range(12):
            opt = Opt(pick.choice(list(OptOps)), pick.randrange(4 + len(opts)), pick.choice([0, 1, 2, 2, 3, 4, 8, 16]))
            try:
                kernel = compile_kernel(ast.sink(KernelInfo(opts=(*opts, opt))), SMALL)
            except KernelOptError:
                continue
            if len(kernel.function.source) > 20_000:
                break
            opts, last = (*opts, opt), kernel
        if opts:
            kernels[opts] = last
    for opts, result in zip(kernels, run_all(cluster, list(kernels.values()))):
        assert_same(result, expected, atol=1e-4, label=str(opts))


@pytest.mark.parametrize("name", KERNELS)
def test_any_options_give_the_right_result_or_are_refused(cluster, name):
    check_random_options(cluster, name, 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_many_options(cluster, name):
    check_random_options(cluster, name, 150)


@pytest.mark.parametrize(
    "changes", [{"kind": "gpu"}, {"vector_width": 4}, {"vector_width": 8}, {"vector_width": 16}], ids=str
)
def test_the_heuristics_of_other_devices(cluster, changes):
    info = msgspec.structs.replace(SMALL, **changes)
    kernels = [compile_kernel(ast.sink(), info) for ast, _ in KERNELS.values()]
    assert (max(kernels[0].local_size) > 1) == (info.kind == "gpu")
    for (name, (_, expected)), result in zip(KERNELS.items(), run_all(cluster, kernels)):
        assert_same(result, expected, atol=1e-4, label=name)


@pytest.mark.parametrize("name", KERNELS)
def test_each_pass_leaves_its_form(name):
    loops = tidy_ranges(KERNELS[name][0].sink())
    forms = {
        form: list(toposort([ast]))
        for form, ast in [("loops", loops), *passes(loops, SMALL, choose_opts(loops, SMALL))]
    }

    def kinds(form):
        return [node.arg.type for node in forms[form] if node.op is Op.RANGE]

    assert not any(node.op in TENSOR_OPS or node.shape for node in forms["loops"] + forms["tiled"])
    assert set(kinds("loops")) <= {AxisType.GLOBAL, AxisType.LOOP, AxisType.REDUCE}
    assert sorted(node.arg.number for node in forms["loops"] if node.op is Op.RANGE) == list(range(len(kinds("loops"))))
    assert kinds("tiled").count(AxisType.GLOBAL) <= 3
    assert not {AxisType.UPCAST, AxisType.UNROLL} & set(kinds("expanded"))
    assert not any(node.op in (Op.IDIV, Op.MOD) for node in forms["lowered"] if node.op in ARITHMETIC)
    assert not any(nodes[-1].ranges for nodes in forms.values())


def test_indices_widen_when_they_must():
    def source(size):
        axis = UOp.range(size, 0)
        ast = UOp(Op.PARAM, dtypes.uint8, (), Param(0, size)).load(axis).store(1).end(axis).sink()
        return compile_kernel(ast, SMALL).function.source

    assert "long r0" in source(1 << 32) and "long" not in source(1 << 30)


def test_a_device_without_float64_says_so():
    with pytest.raises(CompileError, match="no float64"):
        compile_kernel(UOp(Op.PARAM, dtypes.float64, (), Param(0, 1)).load(0).store(1).sink(), SMALL)


def test_a_kernels_name_cannot_carry_code():
    function = compile_kernel(out.load(0).store(1).sink(KernelInfo(name="1(){}; void x")), SMALL).function
    assert function.name.isidentifier()
