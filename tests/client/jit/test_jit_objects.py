"""A graph serves a call only while what the function read of its arguments is as it was."""

import argparse
import array
import collections
import dataclasses
import functools
import gc
import logging
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import tgd
from tgd import Tensor, nn

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("error::RuntimeWarning")]


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    @property
    def derived(self):
        return self.v

    def __call__(self, x):
        return x * self.v

    @tgd.jit
    def scale(self, x):
        return self(x)


class Slotted:
    __slots__ = ("v",)


class Table(dict):
    pass


@dataclasses.dataclass
class Layer:
    def __call__(self):
        return self.v


def set_v(holder, value):
    holder.v = value


def closure():
    v = None
    return lambda: v


def item(key):
    return lambda holder: holder[key], lambda holder, value: holder.__setitem__(key, value)


def inside(make, read, write):
    return lambda: Plain(inner=make()), lambda holder: read(holder.inner), lambda holder, v: write(holder.inner, v)


ATTRIBUTE = (lambda holder: holder.v), set_v
HOLDERS = {
    "object": (Plain, *ATTRIBUTE),
    "slots": (Slotted, *ATTRIBUTE),
    "namespace": (argparse.Namespace, *ATTRIBUTE),
    "class": (lambda: type("Settings", (), {}), *ATTRIBUTE),
    "module": (lambda: types.ModuleType("settings"), *ATTRIBUTE),
    "thread's own": (threading.local, *ATTRIBUTE),
    "attribute of a dict": (Table, *ATTRIBUTE),
    "class attribute": (lambda: type("Settings", (), {})(), lambda o: o.v, lambda o, v: set_v(type(o), v)),
    "class method": (
        lambda: type("Settings", (), {"get": classmethod(lambda cls: cls.v)})(),
        lambda o: o.get(),
        lambda o, v: set_v(type(o), v),
    ),
    "name with a dot": (Plain, lambda o: getattr(o, "a.v"), lambda o, v: setattr(o, "a.v", v)),
    "property": (Plain, lambda o: o.derived, set_v),
    "vars": (Plain, lambda o: vars(o)["v"], set_v),
    "callable dataclass": (Layer, lambda o: o(), set_v),
    "mapping": (collections.ChainMap, *item("v")),
    "key": (lambda: {Plain(): 0}, lambda o: next(iter(o)).v, lambda o, v: set_v(next(iter(o)), v)),
    "closure": (closure, lambda f: f(), lambda f, v: setattr(f.__closure__[0], "cell_contents", v)),
    "partial": (lambda: functools.partial(getattr, Plain(), "v"), lambda f: f(), lambda f, v: set_v(f.args[0], v)),
    "nested": inside(Plain, *ATTRIBUTE),
    "nested list": inside(lambda: [0], *item(0)),
    "nested dict": inside(dict, *item("v")),
    "nested array": inside(lambda: np.zeros(1), *item(0)),
    "buffer": (lambda: array.array("d", [0]), *item(0)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_change_inside_an_argument_is_seen(name):
    (make, read, write), runs = HOLDERS[name], []
    holder, x = make(), Tensor([2.0])
    function = tgd.jit(lambda x, holder: runs.append(None) or x * read(holder))
    values = [3.0, 5.0] + ([] if name in ("nested array", "buffer") else [Tensor([7.0]), Tensor([9.0])])
    for value in values:
        write(holder, value)
        assert [function(x, holder).item() for _ in range(2)] == [2 * float(value)] * 2
    assert len(runs) == len(values)


def test_self_is_an_argument_however_it_is_bound():
    model, x = Plain(), Tensor([2.0])
    forms = model.scale, tgd.jit(model), tgd.jit(model.__call__), tgd.jit(functools.partial(Plain.__call__, model))
    for model.v in (3.0, 5.0):
        assert [function(x).item() for function in forms] == [2 * model.v] * 4


def test_an_attribute_that_appears_or_that_hides_a_method_is_seen():
    model, x = Plain(v=3.0), Tensor([2.0])
    function = tgd.jit(lambda x, model: model.__call__(x) * getattr(model, "gain", 1))
    results = [function(x, model).item()]
    for name, value in (("gain", 5.0), ("__call__", lambda x: x)):
        setattr(model, name, value)
        results.append(function(x, model).item())
    assert results == [6, 30, 10]


def test_a_list_with_two_names_that_part_is_seen():
    holder, x = Plain(), Tensor([2.0])
    holder.a = holder.b = [3.0]
    function = tgd.jit(lambda x, holder: x * (holder.a[0] + holder.b[0]))
    assert function(x, holder).item() == 12
    holder.b = [5.0]
    assert function(x, holder).item() == 16


def test_a_function_that_changes_its_argument_is_run_each_time():
    def count(x, counter, dice):
        counter.v += 1
        return x * (counter.v + dice.randrange(1000))

    def results(function):
        x, counter, dice = Tensor([2.0]), Plain(v=1), random.Random(0)
        return [function(x, counter, dice).item() for _ in range(3)], counter.v

    assert results(tgd.jit(count)) == results(count)


def test_what_a_step_does_not_read_changes_with_no_new_capture():
    layer, runs = nn.Linear(1, 1), []
    trainer = Plain(layer=layer, losses=[], batches=(n for n in range(9)), lock=threading.Lock())
    trainer.log, trainer.out, trainer.sizes = logging.getLogger(__name__), sys.stderr, [1000]
    optimizer = nn.optim.SGD(nn.state.get_parameters(layer), 0.1)

    @tgd.jit
    def step(trainer, optimizer, x):
        runs.append((trainer.lock, trainer.log, trainer.out, trainer.sizes))
        optimizer.zero_grad()
        loss = trainer.layer(x).square().sum().backward()
        optimizer.step()
        return loss

    for trainer.number in range(4):
        trainer.losses.append(step(trainer, optimizer, Tensor([[1.0]])).item())
        trainer.sizes, optimizer.lr = [int("1000")], 0.05
    assert len(runs) == 1 and trainer.losses == sorted(set(trainer.losses), reverse=True)
    assert "__getattribute__" not in vars(Plain)


@pytest.mark.parametrize(
    ("wrap", "read", "cause"),
    [(iter, next, "a generator,"), (lambda n: Plain(n=n), lambda o: next(o.n), r"a generator in Plain\.n,")],
)
def test_what_cannot_be_seen_into_is_read_at_each_call(wrap, read, cause):
    holder, x = wrap(n for n in range(2, 10)), Tensor([2.0])
    function = tgd.jit(lambda x, holder: x * read(holder))
    with pytest.warns(RuntimeWarning, match=cause):
        assert [function(x, holder).item() for _ in range(8)] == list(range(4, 20, 2))


def test_a_cached_property_settles_beside_what_cannot_be_seen_into():
    class Trainer(Plain):
        v = functools.cached_property(lambda self: 3.0)

    trainer, x = Trainer(batches=(n for n in range(9))), Tensor([2.0])
    assert [trainer.scale(x).item() for _ in range(10)] == [6] * 10


def test_what_another_thread_does_to_an_argument_needs_no_new_capture():
    trainer, x, runs = Plain(v=3.0, batches=(n for n in range(9)), loaded=0), Tensor([2.0]), []

    def load():
        trainer.loaded += 1 + next(trainer.batches)

    @tgd.jit
    def step(trainer, x):
        runs.append(loader := threading.Thread(target=load))
        loader.start()
        loader.join()
        return trainer(x)

    assert [step(trainer, x).item() for _ in range(3)] == [6] * 3 and len(runs) == 1


def test_a_graph_keeps_no_part_of_an_argument_alive():
    holder = Plain(inner=types.SimpleNamespace(layers=[Plain(v=Tensor([3.0]))]))
    function = tgd.jit(lambda x, holder: holder.inner.layers[0](x))
    function(Tensor([2.0]), holder)
    weight = weakref.ref(holder.inner.layers[0].v)
    del holder.inner
    gc.collect()
    assert weight() is None


def test_results_can_be_keyed_by_objects():
    layer = Plain(v=3.0)
    assert tgd.jit(lambda x, layer: {layer: layer(x)})(Tensor([2.0]), layer)[layer].item() == 6


class Unhashable(type):
    __hash__ = None


class Abstract:
    def __get__(self, instance, owner):
        raise NotImplementedError


class Optional(types.ModuleType):
    def __getattr__(self, name):
        raise ImportError(name)


@pytest.mark.parametrize(
    "make",
    [Unhashable("Settings", (), {}), lambda: type("Settings", (), {"w": Abstract(), "a.b": 1}), lambda: Optional("m")],
    ids=["metaclass", "descriptor", "module"],
)
def test_an_object_with_odd_ways_is_replayed_until_it_changes(make):
    holder, x, runs = Plain(inner=make()), Tensor([2.0]), []
    function = tgd.jit(lambda x, holder: runs.append(None) or x * holder.inner.v)
    for holder.inner.v in (3.0, 5.0):
        assert [function(x, holder).item() for _ in range(2)] == [2 * holder.inner.v] * 2
    assert len(runs) == 2


def test_an_object_that_raises_when_it_is_looked_at_does_not_fail_the_call():
    holder = Plain(v=3.0, parent=weakref.proxy(Plain()))
    function = tgd.jit(lambda x, holder: holder(x) if holder.parent is not None else x)
    assert [function(Tensor([2.0]), holder).item() for _ in range(2)] == [6, 6]


def test_a_method_that_changes_self_is_run_at_each_call_and_says_so():
    class Counter(Plain):
        @tgd.jit
        def step(self, x):
            self.v += 1
            return self(x)

    counter, x = Counter(v=1), Tensor([2.0])
    with pytest.warns(RuntimeWarning, match="change no object"):
        assert [counter.step(x).item() for _ in range(8)] == list(range(4, 20, 2))


def test_captures_in_two_threads_can_share_a_class():
    ours, theirs, x = Plain(v=3.0), Plain(v=5.0), Tensor([2.0])

    @tgd.jit
    def step(x, holder):
        (other := threading.Thread(target=theirs.scale, args=(outside,))).start()
        other.join()
        return holder(x)

    outside = Tensor([1.0])
    for ours.v in (3.0, 7.0):
        assert step(x, ours).item() == 2 * ours.v
    assert "__getattribute__" not in vars(Plain)
