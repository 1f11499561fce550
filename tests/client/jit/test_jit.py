"""A jitted function gives what the plain one gives, or raises CaptureError."""

import collections
import dataclasses
import gc
import types
import warnings

import numpy as np
import pytest
import torch

import tgd
from tgd import CaptureError, Tensor, Variable
from tgd.client.jit.function import MAX_GRAPHS

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def vector(value):
    return Tensor(np.full(4, value, np.float32))


def first(*tensors):
    return [float(tensor.numpy().flat[0]) for tensor in tensors]


def counted(function):
    """The function, jitted, with the number of times that it has really been run."""

    def run(*args, **kwargs):
        jitted.captures += 1
        return function(*args, **kwargs)

    jitted = tgd.jit(run)
    jitted.captures = 0
    return jitted


def test_results_are_not_overwritten_and_can_be_fed_back():
    double, results = counted(lambda x: x * 2), [vector(1)]
    for _ in range(5):
        results.append(double(results[-1]))
    assert first(*results) == [1, 2, 4, 8, 16, 32]
    assert double.captures == 1


@dataclasses.dataclass
class Batch:
    x: Tensor
    scale: float


def test_tensors_in_containers_and_keywords_are_inputs():
    add = counted(lambda items, table, *, batch: {"sum": [items[0] + table["k"][0] + batch.x * batch.scale], "n": 3})
    for n in (1, 2, 3):
        result = add([vector(n)], {"k": (vector(10 * n),)}, batch=Batch(vector(n), 100.0))
        assert (first(*result["sum"]), result["n"]) == ([111 * n], 3)
    assert add.captures == 1


def test_one_tensor_passed_twice_or_also_closed_over():
    outer = vector(100)

    def bump(a, b):
        a += 1
        return a + b + outer

    def outcomes(function):
        outer.assign(100)
        x, y = vector(1), vector(10)
        calls = [(x, x), (x, y), (outer, y), (y, x), (x, outer), (y, y), (outer, outer), (x, y), (x, x.clone())]
        return [first(function(*pair), x, y, outer) for pair in calls * 2]

    assert outcomes(tgd.jit(bump)) == outcomes(bump)


def test_scalars_shapes_types_devices_and_the_mode_are_never_frozen(hosts):
    scale = counted(lambda x, k: x * k * (2 if Tensor.training else 1))
    for _ in range(2):
        assert [scale(vector(1), k).tolist()[0] for k in (2, 3.5)] == [2, 3.5]
        assert scale(Tensor([1, 1]), 2).tolist() == [2, 2]
        assert scale(Tensor([1, 1]), 2.0).dtype == "float32"
        assert scale(vector(1).to(hosts[1]), 2).device is hosts[1]
        with Tensor.train():
            assert first(scale(vector(1), 2)) == [4]
    assert scale.captures == 6


def test_variables_change_with_no_new_capture():
    table, n = Tensor(np.arange(10, dtype=np.float32)), Variable("n", 1, 9)
    head = counted(lambda count: (table[:count] * 2, table[count] + count, count + 1))
    total = counted(lambda x: x.sum())
    for value in (3, 9, 1):
        part, element, more = head(n.bind(value))
        assert (part.tolist(), element.item(), int(more)) == ([2 * i for i in range(value)], 2 * value, value + 1)
        assert total(part).item() == value * (value - 1)
    assert (head.captures, total.captures) == (1, 1)


def test_random_draws_are_those_of_the_plain_function():
    def noisy(x):
        return x + Tensor.rand(4) * 2 + Tensor.rand(4)

    def draws(function):
        Tensor.manual_seed(3)
        return [(function(vector(0)).tolist(), Tensor.rand(4).tolist()) for _ in range(3)]

    jitted, plain = tgd.jit(noisy), draws(noisy)
    assert len({str(pair) for pair in plain}) == 3
    assert draws(jitted) == draws(jitted) == plain


class Counter:
    def __init__(self, start):
        self.total = vector(start)

    @tgd.jit
    def add(self, x):
        self.total += x
        return self.total * 1

    @tgd.jit
    def rebind(self, x):
        self.total = self.total + x


def test_instances_have_their_own_graphs():
    a, b = Counter(0), Counter(100)
    assert first(*(counter.add(vector(1)) for counter in (a, b, a, b, a))) == [1, 101, 2, 102, 3]
    for start in range(5):  # a new one may get the address of the last
        assert first(Counter(start).add(vector(1))) == [start + 1]


def test_state_that_is_returned_is_the_tensor_itself():
    total = vector(0)
    add = tgd.jit(lambda x: (total.assign(total + x), total.clone()))
    (same, snapshot), _ = add(vector(1)), add(vector(1))
    assert same is total and first(same, snapshot) == [2, 1]


def test_state_that_is_replaced_rather_than_assigned_stays_right_and_warns():
    counter, history = Counter(0), []
    with pytest.warns(RuntimeWarning, match="keeps being captured"):
        for _ in range(10):
            counter.rebind(vector(1))
            history.append(counter.total)
    assert first(*history) == list(range(1, 11))


def test_state_that_is_made_in_the_first_call():
    state = {}

    @counted
    def accumulate(x):
        state.setdefault("sum", Tensor.zeros(4)).assign(state["sum"] + x)
        return state["sum"] * 2

    assert first(*(accumulate(vector(n)) for n in (1, 2, 3, 4))) == [2, 6, 12, 20]
    assert accumulate.captures == 2


def test_an_argument_that_is_kept():
    kept = []
    keep = tgd.jit(kept.append)
    for n in range(3):
        keep(vector(n))
    assert first(*kept) == [0, 1, 2]


def test_updates_in_place_read_the_old_values():
    a, b = Tensor(np.arange(64.0)), Tensor(np.zeros(64))
    expected_a, expected_b = a.numpy(), b.numpy()

    @tgd.jit
    def churn():
        old = a.clone()
        a.assign(b.flip(0) + 1)
        b.assign(old)
        b[1:] = b[:-1]
        return old

    for _ in range(3):
        view = a[:5]
        assert np.array_equal(churn().numpy(), expected_a)
        assert np.array_equal(view.numpy(), expected_a[:5])
        expected_a, expected_b = expected_b[::-1] + 1, np.concatenate([expected_a[:1], expected_a[:-1]])
        assert np.array_equal(a.numpy(), expected_a) and np.array_equal(b.numpy(), expected_b)


def test_an_update_on_the_way_to_the_result_spares_what_shares_the_input():
    @tgd.jit
    def turn(x):
        x[0] = 9.0
        return x.assign(x.flip(0)).clone()

    x = Tensor([1.0, 2.0, 3.0])
    old, lazy = x.clone(), x * 2
    assert [t.tolist() for t in (turn(x), turn(x), old, lazy)] == [[3, 2, 9], [9, 2, 9], [1, 2, 3], [2, 4, 6]]


def test_tensors_in_other_containers_are_inputs_too():
    class Table(dict):
        pass

    total = tgd.jit(lambda table, queue, space, batch: table["x"] + queue[0] + space.x + batch.extra)
    table, queue, space, kept = Table(), collections.deque([None]), types.SimpleNamespace(), []
    for n in (1, 2):
        batch = Batch(vector(0), 1.0)
        kept += [vector(n) for _ in range(4)]
        table["x"], queue[0], space.x, batch.extra = kept[-4:]
        assert first(total(table, queue, space, batch)) == [4 * n]


def test_a_cache_is_written_in_place_unless_it_is_shared():
    cache, at = Tensor.zeros(8, 4).contiguous().realize(), Variable("at", 0, 7)
    write = tgd.jit(lambda row, position: cache.__setitem__(position, row))
    buffer = cache.buffer
    for n in range(3):
        write(vector(n + 1), at.bind(n))
    assert cache.buffer is buffer
    snapshot = cache.clone()
    write(vector(9), at.bind(0))
    assert (snapshot.numpy()[:4, 0].tolist(), cache.numpy()[:4, 0].tolist()) == ([1, 2, 3, 0], [9, 2, 3, 0])


def test_closed_over_tensors_are_read_at_each_call():
    holder = [vector(1)]
    add = tgd.jit(lambda x: x + holder[0] + Tensor([1000.0] * 4))
    assert first(add(vector(10))) == [1011]
    holder[0].assign(2)
    assert first(add(vector(10))) == [1012]
    holder[0] = vector(3)  # which frees the buffer that the graph last used
    gc.collect()
    clutter = [vector(-1) for _ in range(10)]
    assert first(add(vector(10)), clutter[0]) == [1013, -1]


def test_a_graph_keeps_nothing_of_what_it_closed_over(cluster):
    model = types.SimpleNamespace(table=Tensor(np.ones(1 << 18, np.float32)))
    shift = counted(lambda x: x + model.table[:4])
    assert first(shift(vector(1)), shift(vector(2))) == [2, 3]
    model.table.requires_grad = False
    assert first(shift(vector(3))) == [4] and shift.captures == 2
    gc.collect()
    before = cluster.stats()["memory_used"]
    del model.table
    assert before - cluster.stats()["memory_used"] == 1 << 20


def test_results_that_are_inputs_constants_or_the_same():
    function = tgd.jit(lambda x: (x, x.reshape(2, 2), (y := x + 1), y, Tensor([7.0]), Tensor.ones(2), None))
    for n in range(3):
        x = vector(n)
        same, square, y, twin, constant, ones, nothing = function(x)
        assert same is x and y is twin and nothing is None
        assert first(square, y, constant, ones) == [n, n + 1, 7, 1]
        constant += 1
        square += 1
        assert first(constant, square, x) == [8, n + 1, n]


def test_an_argument_is_moved_or_sharded_as_it_is(hosts):
    move = tgd.jit(lambda x: (x.to(hosts[1]), x.shard(hosts, 0)))
    for n in range(2):
        assert [(t.device, t.tolist()) for t in move(vector(n))] == [(hosts[1], [n] * 4), (hosts, [n] * 4)]


def test_jitted_functions_nest(cluster):
    inner = tgd.jit(lambda x: x * 2)
    outer = tgd.jit(lambda x: inner(inner(x) + 1))
    assert first(inner(vector(1)), outer(vector(1)), outer(vector(2)), inner(vector(3))) == [2, 6, 10, 6]


def test_a_replay_and_its_read_are_one_message_to_each_host(cluster, hosts):
    step = tgd.jit(lambda x: ((x + 1).to(hosts[1]) * 2).to(hosts[0]))
    step(vector(0))
    before = cluster.stats()
    assert [first(step(vector(n)))[0] for n in range(5)] == [2, 4, 6, 8, 10]
    after = cluster.stats()
    assert [after[key] - before[key] for key in ("messages_sent", "compiles")] == [10, 0]


def test_gradients_are_effects():
    w = Tensor(np.ones(4, np.float32), requires_grad=True)
    accumulate = counted(lambda x: (w * x).sum().backward())
    for expected in (1, 2, 3, 4):
        accumulate(vector(1))
        assert first(w.grad) == [expected]
    w.grad = None
    accumulate(vector(5))
    assert (first(w.grad), accumulate.captures) == ([5], 2)


def test_realizing_a_parameter_keeps_its_earlier_uses():
    def slope(x):
        w = (x * 2).detach().requires_grad_()
        return (w * 3 + w.realize()).sum().gradient(w)[0]

    assert first(slope(vector(1)), tgd.jit(slope)(vector(1))) == [4, 4]


def test_a_gradient_cannot_cross_the_edge_unnoticed():
    w = Tensor(np.ones(4, np.float32), requires_grad=True)
    with pytest.raises(CaptureError, match="gradient"):
        (tgd.jit(lambda: w * 2)() + w).sum().backward()
    with pytest.raises(CaptureError, match="gradient"):
        tgd.jit(lambda x: (x + w).sum().backward())(w * 2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[0].sum().item(), "reads a tensor's value"),
        (lambda x: x[0] if x[0].sum() > 0 else None, "reads a tensor's value"),
        (lambda x: x[0][x[0] > 0], "reads a tensor's value"),
        (lambda x: Tensor.manual_seed(1), "sets the random seed"),
        (lambda x: x.append(x[0]), "changes a list"),
        (lambda x: iter(x), "returns a list_iterator"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_its_line(function, reason):
    with pytest.raises(CaptureError, match=rf"{reason}.*test_jit\.py:\d+"):
        tgd.jit(function)([vector(1)])


def test_an_array_argument_is_refused():
    for array in (np.ones(2), torch.ones(2)):
        with pytest.raises(CaptureError, match="pass a Tensor"):
            tgd.jit(Tensor)(array)


def test_a_capture_that_fails_changes_nothing():
    state = vector(1)

    @tgd.jit
    def fail():
        state.assign(2)
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert first(state) == [1]


def test_the_cache_is_bounded(cluster):
    scale, x, used = counted(lambda x, k: (x * k).contiguous() + k), vector(1), []
    with warnings.catch_warnings(action="ignore"):
        for k in range(2, 2 * MAX_GRAPHS + 2):
            scale(x, k)
            used.append(cluster.stats()["memory_used"])
        assert first(scale(x, 2)) == [4]
    assert scale.captures == 2 * MAX_GRAPHS + 1
    assert used[-1] <= used[0]


def test_a_sharded_tensor_keeps_its_values_when_only_some_parts_are_updated_in_place(cluster):
    """The last device has no rows."""
    table = Tensor(np.ones((2, 3), np.float32)).shard(cluster.devices[:3], 0, [1, 1, 0]).realize()

    @tgd.jit
    def clear(column):
        table[:, column : column + 1] = 0

    for column in (0, 2):
        clear(tgd.Variable("column", 0, 2).bind(column))
    assert table.tolist() == [[0, 1, 0]] * 2
