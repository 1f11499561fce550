"""Kernels that a user writes, against NumPy."""

import re

import numpy as np
import pytest
from support.devices import as_gpu, compiling_with, gpu_shaped, source_of
from support.fuzz import RandomOptions
from support.oclgrind import complaints, launch_of, needs_oclgrind
from support.reference import assert_same, floats, integers

import tgd
from tgd import AxisType, KernelInfo, KernelOptError, Opt, OptOps, Tensor, UOp, Variable
from tgd.compiler import Op
from tgd.compiler.kernel.pipeline import compile_kernel

LOCAL, LOOP, REDUCE, UPCAST = AxisType.LOCAL, AxisType.LOOP, AxisType.REDUCE, AxisType.UPCAST
A, B, V = floats(16, 32), floats(32, 24), floats(32)
BINS, LENGTHS = integers(50, low=-1, high=9), integers(16, low=0, high=33)


def add_one(out, a):
    i = UOp.range(out.numel(), 0)
    return out.flatten()[i].store(a.flatten()[i] + 1).end(i).sink()


def double(x):
    i = UOp.range(x.shape[0], 0)
    return x[i].store(x[i] * 2).end(i).sink()


def sum_and_product(total, product, a, b):
    i = UOp.range(a.shape[0], 0)
    return UOp.group(total[i].store(a[i] + b[i]), product[i].store(a[i] * b[i])).end(i).sink()


def matmul(out, a, b, opts=None):
    i, j, k = UOp.range(a.shape[0], 0), UOp.range(b.shape[1], 1), UOp.range(a.shape[1], 2)
    return out[i, j].store((a[i, k] * b[k, j]).reduce(k)).end(i, j).sink(KernelInfo("matmul", opts))


def carried_matmul(out, a, b, opts=None):
    i, j, k = UOp.range(a.shape[0], 0), UOp.range(b.shape[1], 1), UOp.range(a.shape[1], 2, REDUCE)
    out = out[i, j].set(0)
    return out[i, j].set(out.after(k)[i, j] + a[i, k] * b[k, j], end=k).end(i, j).sink(KernelInfo(opts=opts))


def tiled_matmul(out, a, b, split=False, opts=None):
    i, j, tile = UOp.range(2, 0), UOp.range(3, 1), UOp.range(4, 2, LOOP)
    x, y, k = UOp.range(8, 3, LOCAL), UOp.range(8, 4, LOCAL), UOp.range(8, 5)
    step = tile % 2 * 2 + tile // 2 if split else tile
    left = UOp.placeholder((8, 8), a.dtype)[y, x].set(a[i * 8 + y, step * 8 + x])
    right = UOp.placeholder((8, 8), a.dtype)[y, x].set(b[step * 8 + y, j * 8 + x])
    total = UOp.placeholder((), a.dtype, "private")[()].set(0)
    total = total[()].set(total.after(tile)[()] + (left[y, k] * right[k, x]).reduce(k), end=tile)
    return out[i * 8 + y, j * 8 + x].store(total[()]).end(i, j, x, y).sink(KernelInfo(opts=opts))


def reversed_rows(out, a):
    row, item = UOp.range(16, 0), UOp.range(32, 1, LOCAL)
    shared = UOp.placeholder((32,), a.dtype)[item].set(a[row, item])
    return out[row, item].store(shared[31 - item]).end(row, item).sink()


def filled_in_a_loop(out, a):
    row, item, turn = UOp.range(16, 0), UOp.range(8, 1, LOCAL), UOp.range(4, 2, LOOP)
    shared = UOp.placeholder((32,), a.dtype)[turn * 8 + item].set(a[row, turn * 8 + item], end=turn)
    return out[row, turn * 8 + item].store(shared[31 - turn * 8 - item]).end(turn).end(row, item).sink()


def own_slots(out, a):
    row, item = UOp.range(16, 0), UOp.range(32, 1, LOCAL)
    shared = UOp.placeholder((32,), a.dtype)[item].set(a[row, item])
    return out[row, item].store(shared[item] * 2).end(row, item).sink()


def in_phases(out, a):
    row, item, k = UOp.range(16, 0), UOp.range(32, 1, LOCAL), UOp.range(32, 2)
    shared = UOp.placeholder((32,), a.dtype)[item].set(a[row, item], end=item)
    return out[row].store(shared[k].reduce(k, op=Op.MAX)).end(row).sink()


def tree_sum(out, a):
    row, item = UOp.range(16, 0), UOp.range(32, 1, LOCAL)
    shared = UOp.placeholder((32,), a.dtype)[item].set(a[row, item])
    for half in (16, 8, 4, 2, 1):
        shared = shared[item].set(shared[item] + shared[item + half], where=item < half)
    return out[row].store(shared[0]).end(row, item).sink()


def softmax(out, a):
    i, j = UOp.range(16, 0), UOp.range(32, 1)
    powers = (a[i, j] - a[i, j].reduce(j, op=Op.MAX)).exp()
    return out[i, j].store(powers / powers.reduce(j)).end(i, j).sink()


def running_sum(out, a):
    i, j = UOp.range(16, 0), UOp.range(32, 1)
    return out[i, j].store(out[i, j - 1] + a[i, j]).end(i, j).sink()


def online_logsumexp(out, a):
    i, j = UOp.range(16, 0), UOp.range(32, 1, LOOP)
    state = UOp.placeholder((2,), a.dtype, "private")
    state = state.after(UOp.group(state[0].store(-np.inf), state[1].store(0)))
    old = state.after(j)
    peak = old[0].maximum(a[i, j])
    total = old[1] * (old[0] - peak).exp() + (a[i, j] - peak).exp()
    state = state.after(UOp.group(state[0].store(peak), state[1].store(total)).end(j))
    return out[i].store(state[0] + state[1].log()).end(i).sink()


def histogram(counts, bins):
    i = UOp.range(50, 0)
    return counts[bins[i]].store(counts[bins[i]] + 1).end(i).sink()


def ragged_sum(out, a, lengths):
    i = UOp.range(16, 0)
    j = UOp.range(lengths[i], 1)
    return out[i].store(a[i, j].reduce(j)).end(i).sink()


def triangle(out, a, opts=None):
    i = UOp.range(16, 0)
    j = UOp.range(i, 1)
    return out[i].store(a[i, j].reduce(j)).end(i).sink(KernelInfo(opts=opts))


def stencil(out, v):
    i = UOp.range(32, 0)
    return out[i].store(v[i - 1] + v[i + 1] + i * 0.5).end(i).sink()


def pairs_swapped(out, a):
    i, j = UOp.range(128, 0), UOp.range(4, 1, UPCAST)
    return out.reshape(128, 4)[i, j].store(a.reshape(128, 4)[i, j // 2 * 2 + 1 - j % 2]).end(i, j).sink()


def with_opts(fxn, *opts):
    return lambda *pointers: fxn(*pointers, opts=tuple(Opt(OptOps[op], *rest) for op, *rest in opts))


POWERS = np.exp(A)
CASES = {  # the function, its inputs, what it gives, and its barriers
    "add one": (add_one, [A], A + 1, 0),
    "matmul": (matmul, [A, B], A @ B, 0),
    "matmul with options": (with_opts(matmul, ("UPCAST", 1, 4), ("LOCAL", 0, 8), ("STAGE", 2, 8)), [A, B], A @ B, 2),
    "carried": (carried_matmul, [A, B], A @ B, 0),
    "carried, with options": (with_opts(carried_matmul, ("UPCAST", 1, 4), ("LOCAL", 0, 5)), [A, B], A @ B, 0),
    "carried, in ragged loops": (with_opts(carried_matmul, ("LOOP", 0, 5), ("UPCAST", 0, 2)), [A, B], A @ B, 0),
    "a loop that stores and loads": (tiled_matmul, [A, B], A @ B, 2),
    "that loop, split": (lambda *pointers: tiled_matmul(*pointers, split=True), [A, B], A @ B, 2),
    "that loop, in another": (with_opts(tiled_matmul, ("LOOP", 1, 2)), [A, B], A @ B, 2),
    "another's slot": (reversed_rows, [A], A[:, ::-1], 1),
    "a loop that only stores": (filled_in_a_loop, [A], A[:, ::-1], 1),
    "its own slot": (own_slots, [A], A * 2, 0),
    "phases": (in_phases, [A], A.max(1), 1),
    "tree": (tree_sum, [A], A.sum(1), 11),
    "one range, three loops": (softmax, [A], POWERS / POWERS.sum(1, keepdims=True), 0),
    "running sum": (running_sum, [A], A.cumsum(1), 0),
    "two carried values": (online_logsumexp, [A], np.log(POWERS.sum(1)), 0),
    "indices from data": (histogram, [BINS], np.bincount(BINS[(BINS >= 0) & (BINS < 8)], minlength=8), 0),
    "extents from data": (ragged_sum, [A, LENGTHS], (A * (np.arange(32) < LENGTHS[:, None])).sum(1), 0),
    "triangle": (triangle, [A], np.tril(A, -1).sum(1), 0),
    "triangle, copied": (with_opts(triangle, ("UPCAST", 0, 16)), [A], np.tril(A, -1).sum(1), 0),
    "out of range": (stencil, [V], np.convolve(V, np.float32([1, 0, 1]), "same") + np.arange(32, dtype="f") / 2, 0),
    "lanes": (pairs_swapped, [A], A.reshape(-1, 2)[:, ::-1].reshape(A.shape), 0),
}


def call(name):
    fxn, inputs, expected, _ = CASES[name]
    out = (Tensor.zeros if fxn is histogram else Tensor.empty)(expected.shape, dtype=expected.dtype)
    return Tensor.custom_kernel(out, *map(Tensor, inputs), fxn=fxn)[0]


def launches(tensor):
    return [item for item in tensor.schedule() if item.program]


@pytest.mark.parametrize(
    "policy",
    [
        compile_kernel,
        gpu_shaped,
        *(pytest.param(RandomOptions(n), marks=[pytest.mark.slow] * (n > 0)) for n in range(12)),
    ],
)
def test_results(cluster, policy):
    with compiling_with(cluster.devices[0], policy):
        results = {name: call(name) for name in CASES}
        Tensor.realize(*results.values())
    for name, result in results.items():
        assert_same(result, CASES[name][2], atol=1e-4, label=name)


@pytest.mark.parametrize("name", CASES)
def test_barriers_go_where_they_are_needed_and_nowhere_else(cluster, name):
    """With no heuristics, which on a GPU would add barriers of their own."""
    with compiling_with(cluster.devices[0], lambda ast, info: compile_kernel(ast, info, ())):
        source = source_of(launches(call(name))[-1])
    assert len(re.findall(r"barrier\(|__syncthreads", source)) == CASES[name][3]


@needs_oclgrind
def test_no_races_and_no_access_out_of_bounds(cluster):
    kernels = {}

    def policy(ast, info):
        kernel = compile_kernel(ast, as_gpu(info))
        return kernels.setdefault(kernel.function.name, kernel)

    with compiling_with(cluster.devices[0], policy):
        items = [launches(call(name))[-1] for name in CASES]
    assert not complaints([launch_of(item, kernels[item.name]) for item in items])


def test_what_is_independent_runs_in_parallel_and_the_rest_in_order(cluster):
    with compiling_with(cluster.devices[0], lambda ast, info: compile_kernel(ast, info, ())):
        assert launches(call("running sum"))[-1].global_size == (16,)
        assert launches(call("carried"))[-1].global_size == (24, 16)
        assert launches(call("indices from data"))[-1].global_size == (1,)


def test_an_upcast_range_that_is_split_leaves_no_loop(cluster):
    assert "for (" not in source_of(launches(call("lanes"))[0])


@pytest.mark.parametrize("op", ["LOCAL", "UPCAST", "UNROLL", "GROUP", "TC"])
def test_a_loop_that_carries_a_value_refuses_to_be_spread(cluster, op):
    out = Tensor.empty(16, 24).custom_kernel(Tensor(A), Tensor(B), fxn=with_opts(carried_matmul, (op, 2, 4)))[0]
    with pytest.raises(KernelOptError, match="depends on the one before"):
        out.realize()


def test_an_uninitialised_output_costs_nothing_and_the_kernel_is_estimated(cluster):
    [item] = call("matmul").schedule()
    assert item.name.startswith("matmul_") and item.origin.startswith("custom_kernel (test_custom_kernels.py:")
    assert item.estimates == tgd.Estimates(2 * 16 * 32 * 24, 4 * (A.size + B.size + 16 * 24))


def test_several_outputs_come_from_one_launch_after_the_inputs_and_before_the_readers(cluster):
    v = Tensor(V)
    total, product, a, _ = Tensor.empty(32).custom_kernel(Tensor.empty(32), v.exp(), v[::-1], fxn=sum_and_product)
    before = cluster.stats()["kernels"]
    assert_same(total.sum(), (np.exp(V) + V[::-1]).sum())
    assert_same(product, np.exp(V) * V[::-1])
    assert_same(a, np.exp(V))
    assert cluster.stats()["kernels"] - before == 4


def test_a_tensor_is_overwritten_only_if_that_cannot_be_seen(cluster):
    x = Tensor(V)
    [doubled] = x.custom_kernel(fxn=double)
    assert [item.kind for item in doubled.schedule()] == ["copy", "kernel"]
    assert_same(doubled, V * 2)
    assert_same(x, V)
    earlier = x + 1
    [x] = x.custom_kernel(fxn=double)[0].custom_kernel(fxn=double)
    assert [item.kind for item in x.schedule(earlier)] == ["kernel"] * 3
    x.realize(earlier)
    assert_same(x, V * 4)
    assert_same(earlier, V + 1)
    assert_same(Tensor.custom_kernel(x, x[::-1], fxn=add_one)[0], V[::-1] * 4 + 1)


def test_a_kernel_that_is_written_again_is_not_compiled_again(cluster):
    call("a loop that stores and loads").realize()
    before = cluster.stats()["compiles"]
    call("a loop that stores and loads").realize()
    assert cluster.stats()["compiles"] == before


def product(a, b):
    def gradient(g, out, a, b):
        return None, product(g, b.T), product(a.T, g)

    return Tensor.empty(a.shape[0], b.shape[1], device=a.device).custom_kernel(a, b, fxn=matmul, grad_fxn=gradient)[0]


def test_a_gradient_function(cluster):
    a, b = Tensor(A, requires_grad=True), Tensor(B, requires_grad=True)
    product(a, b).realize().square().sum().backward()
    assert_same(a.grad, 2 * A @ B @ B.T, atol=1e-3)
    assert_same(b.grad, 2 * A.T @ A @ B, atol=1e-3)


def test_several_outputs_pass_their_gradients_on_together(cluster):
    calls = []

    def gradient(of_total, of_product, total, product, a, b):
        calls.append(1)
        return None, None, of_total + of_product * b, of_total + of_product * a

    a, b = Tensor(V, requires_grad=True), Tensor(V[::-1], requires_grad=True)
    total, both, _, _ = Tensor.custom_kernel(
        a.empty_like(), a.empty_like(), a, b, fxn=sum_and_product, grad_fxn=gradient
    )
    assert_same((3 * total + both).sum().gradient(a)[0], 3 + V[::-1])
    assert_same(both.sum().gradient(b)[0], V)
    assert len(calls) == 2


def test_under_jit_with_a_variable(cluster):
    @tgd.jit
    def step(state, x, n):
        state.assign(state.custom_kernel(fxn=double)[0])
        return Tensor.empty(n).custom_kernel(x[:n] * state[:n], fxn=add_one)[0].sum()

    state, x = Tensor(V), Tensor(V)
    for turn, count in enumerate((32, 5, 17), 1):
        assert_same(step(state, x, Variable("n", 1, 32).bind(count)), (V * V * 2**turn + 1)[:count].sum(), rtol=1e-4)
        compiles = cluster.stats()["compiles"] if turn == 1 else compiles  # noqa: F821
    assert cluster.stats()["compiles"] == compiles
    assert_same(state, V * 8)


def test_on_shards_each_device_runs_it_on_its_parts(hosts):
    a, b = Tensor(A, requires_grad=True), Tensor(B).shard(hosts)
    rows = a.shard(hosts, 0, sizes=(10, 0, 6)) * 2
    out = Tensor.empty(16, 24, device=hosts).custom_kernel(
        rows, b, fxn=matmul, grad_fxn=lambda g, *_: (None, g @ b.T, None)
    )[0]
    assert "transfer" not in {
        item.kind for item in Tensor.empty(32).shard(hosts, 0).custom_kernel(fxn=double)[0].schedule()
    }
    assert_same(out, 2 * A @ B, atol=1e-4)
    assert_same(out.sum().gradient(a)[0], np.broadcast_to(2 * B.sum(1), A.shape), atol=1e-4)
    assert_same(tgd.jit(lambda x: x.empty_like().custom_kernel(x, fxn=add_one)[0])(rows.detach()), A * 2 + 1)
    with pytest.raises(ValueError, match="not split: shard it"):
        Tensor.empty(5, device=hosts).custom_kernel(rows, fxn=lambda out, a: out[0].store(1).sink())


def divergent(out):
    item = UOp.range(8, 0, LOCAL)
    turn = UOp.range(item, 1)
    shared = UOp.placeholder((8,), out.dtype)[item].set(turn)
    return out[item].store(shared[7 - item].reduce(turn)).end(item).sink()


I = UOp.range(8, 0)  # noqa: E741


@pytest.mark.parametrize(
    ("fxn", "error", "words"),
    [
        (lambda out: out[I].store(1).end(I), TypeError, r"\.sink\(\)"),
        (lambda out: out[I].store(1).sink(), ValueError, "range 0 .* never ended"),
        (lambda out: out[I].sink(), TypeError, "a store is needed"),
        (lambda out: out[I, I], IndexError, "takes 1 indices"),
        (lambda out: out[8], IndexError, "out of range"),
        (lambda out: out[out[I]], TypeError, "an index is an integer"),
        (lambda out: (out[I] + 1).store(1), TypeError, "only an element"),
        (lambda out: out[I].store(1).end(I + 1).sink(), TypeError, "take ranges"),
        (lambda out: out[I].store(1).end(I, I).sink(), ValueError, "are the same"),
        (lambda out: out[I].store(Tensor(1.0).uop).end(I).sink(), TypeError, "only the tensors that it is given"),
        (lambda out: out.reshape(3, 3), ValueError, "cannot view"),
        (lambda out: UOp.placeholder((8,), "float32")[I].store(1).end(I).sink(), ValueError, "stores to none"),
        (
            lambda out: out[0].store(UOp.placeholder((1 << 28,), "int8")[0].set(1)[0]).sink(),
            KernelOptError,
            "local memory",
        ),
        (lambda out: 1 if out[I] == 0 else 2, TypeError, "no truth value.*write where"),
        (lambda out: out[I] != 0 and out[I] < 5, TypeError, "no truth value"),
        (lambda out: out[I] in (0, 1), TypeError, "no truth value"),
        (lambda out: I in range(3), TypeError, "no truth value"),
        (lambda out: max(out[I], 0), TypeError, "no truth value"),
        (lambda out: out[I].store(out == 0).end(I).sink(), TypeError, "not a value"),
        (divergent, KernelOptError, "differ in their number of turns"),
    ],
)
def test_mistakes_are_named(cluster, fxn, error, words):
    with pytest.raises(error, match=words):
        Tensor.empty(8).custom_kernel(fxn=fxn)[0].realize()


def test_equality_compares_values_in_a_kernel_and_nodes_elsewhere(cluster):
    def compare(out, a):
        i = UOp.range(a.shape[0], 0)
        assert a.shape[0] == out.shape[0] != 1 and a[i] != None  # noqa: E711
        tests = a[i] == 0, np.float32(2) == a[i], a[i] != a[i], i == 3, (a[i] > 1) == np.True_, a[i] == a[3 - i]
        bits = sum(test.where(1 << at, 0) for at, test in enumerate(tests))
        return out[i].store(bits, where=i != 4).end(i).sink()

    array, n = np.float32([0, 2, np.nan, 0, 7]), Variable("n", 1, 5).bind(5)
    out = Tensor.full(n, -1).custom_kernel(Tensor(array)[:n], fxn=compare)[0]
    assert out.tolist() == [1 + 32, 2 + 16, 4, 1 + 8 + 32, -1]
    assert (I == I, I == 0, I != I + 1) == (True, False, True)


def test_a_missing_or_wrong_gradient_is_named(cluster):
    x = Tensor(V, requires_grad=True)
    for grad_fxn, words in [
        (None, "give it a grad_fxn"),
        (lambda g, x: g, "for each of"),
        (lambda g, x: [g[1:]], "shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            x.custom_kernel(fxn=double, grad_fxn=grad_fxn)[0].sum().backward()
