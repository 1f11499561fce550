"""An update runs in place unless a tensor, a pending expression or a `uop` holds the old value. Nothing else counts."""

import gc
import sys

import pytest

import tgd
from tgd import Tensor, UOp
from tgd.client.lazy.values import buffers_of
from tgd.compiler import Op
from tgd.compiler.ir.uop import substitute

pytestmark = pytest.mark.usefixtures("cluster")


def add_in_place(x, w):
    x.assign(x + w).realize()


updates = pytest.mark.parametrize("update", [add_in_place, tgd.jit(add_in_place)], ids=["eager", "jitted"])


def test_a_node_cannot_be_changed_and_outlasts_the_computing_of_its_tensor():
    y = Tensor([10.0]) + Tensor([3.0])
    node = y.uop
    for change in (lambda: setattr(node, "op", Op.SUB), lambda: delattr(node, "src")):
        with pytest.raises(AttributeError, match="cannot be changed"):
            change()
    sources = node.src
    y.realize()
    assert (node.op, node.src, y.uop.op) == (Op.ADD, sources, Op.BUFFER)
    assert UOp(Op.ADD, node.dtype, sources) is node and Tensor(node).item() == 13


@updates
def test_a_python_reference_to_a_buffers_node_costs_no_copy(update):
    x, w = Tensor([10.0]), Tensor([3.0])
    buffer, in_a_traceback = x.buffer, (x._node, x._node.arg)
    update(x, w)
    assert buffers_of(x._node) == (buffer,) and x.item() == 13
    assert Tensor(in_a_traceback[0]).item() == 13  # as for a thread that read the tensor just before


@updates
@pytest.mark.parametrize("keep", [Tensor.clone, Tensor.neg, lambda x: x.uop, lambda x: x.neg().uop.src])
def test_each_kind_of_holder_keeps_the_old_value_until_it_is_gone(update, keep):
    x, w = Tensor([10.0]), Tensor([3.0])
    first, kept = x.buffer, keep(x)
    update(x, w)
    assert x.buffer is not first and abs(Tensor(kept[0] if isinstance(kept, tuple) else kept).item()) == 10
    second, kept = x.buffer, keep(x)
    del kept
    update(x, w)
    assert x.buffer is second and x.item() == 16


@updates
def test_a_debugger_that_keeps_every_local_changes_no_result(update):
    def program():
        x, w = Tensor([10.0]), Tensor([3.0], requires_grad=True)
        results = []
        for _ in range(2):
            results += [x + w, x.clone()]
            (x * w).sum().backward()
            update(x, w.detach())
        return [tensor.item() for tensor in (*results, x, w.grad)]

    def keep_locals(frame, event, value):
        if "client/lazy" in frame.f_code.co_filename or "client/tensor" in frame.f_code.co_filename:
            seen.append(dict(frame.f_locals))

    seen, plain, outer = [], program(), sys.getprofile()
    sys.setprofile(keep_locals)
    try:
        watched = program()
    finally:
        sys.setprofile(outer)
    assert seen and watched == plain == [13, 10, 16, 13, 16, 23]


def test_a_gradient_reaches_a_parameter_through_a_node_from_before_it_was_computed():
    p = Tensor.full((1,), 3.0, requires_grad=True)
    node = (p * p).uop
    p.realize()
    assert Tensor(node).sum().gradient(p)[0].item() == 6


def test_a_rewrite_beneath_a_detach_is_kept():
    x, w = Tensor([10.0]), Tensor([3.0])
    assert Tensor(substitute((x + x).detach().uop, {x.uop: w.uop})).item() == 6


def test_holders_make_no_cycle_that_would_keep_memory(cluster):
    gc.collect()
    gc.disable()
    try:
        before, x = cluster.stats()["memory_used"], Tensor([10.0])
        kept = (x + x).uop, x.clone()
        add_in_place(x, x)
        del x, kept
        assert cluster.stats()["memory_used"] == before
    finally:
        gc.enable()


def test_a_tensor_in_collected_garbage_is_held_until_its_finalizer_has_run(cluster):
    weight, seen = Tensor([1.0, 2.0]).realize(), []

    class Cycle:
        def __init__(self):
            self.itself, self.old = self, weight.clone()

        def __del__(self):
            weight.assign(weight + 1).realize()
            seen.append(self.old.tolist())

    Cycle()
    gc.collect()
    assert (seen, weight.tolist()) == ([[1, 2]], [2, 3])
