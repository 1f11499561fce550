"""The choice of a layout, on measurements that are made up. Devices are names here."""

import math

import pytest

from tgd.client.cluster.links import Link
from tgd.models.planning.costs import CostModel, Layout, Speed, Stage, Workload
from tgd.models.planning.search import Memory, options

LAYER, FRONT = 125e6, 700e6
LLAMA_8B = Workload(32, LAYER, 400e6, 2, width=4096, embedding=(4 * 4096,), vocabulary=128_256, key_heads=8, slots=1)
BUS, GIGABIT, SLOW = Link(2e-5, 1e10), Link(4e-4, 1.17e8), Link(5e-3, 1.17e7)
FAST = Speed(15e9)


def choose(speeds, link, free=math.inf, slots=1, layers=(LAYER,) * 32):
    costs = CostModel(LLAMA_8B._replace(slots=slots), speeds, link if callable(link) else lambda *_: link)
    free = free if isinstance(free, dict) else dict.fromkeys(speeds, free)
    found = options(costs, Memory(free, layers, FRONT))
    return found and {"".join(sorted(devices)): count for devices, count in found[0].layout.stages}


def test_a_forecast_adds_up_reading_and_crossing():
    costs = CostModel(LLAMA_8B, {"a": FAST, "b": Speed(5e9)}, lambda *_: GIGABIT)
    hop, logits = 4e-4 + 4 * 4096 / 1.17e8, 4e-4 + 2 * 128_256 / 1.17e8
    pipeline = Layout(("a",), (Stage(("a",), 20), Stage(("b",), 12)))
    assert 1 / costs.forecast(pipeline).alone == pytest.approx(2.9e9 / 15e9 + 1.5e9 / 5e9 + 2 * hop)
    tensor = Layout(("a", "b"), (Stage(("a", "b"), 32),))
    summing, token = 2 * 4 * 4096 / 5e9, 4e-4 + 4 / 1.17e8
    assert 1 / costs.forecast(tensor).alone == pytest.approx(2.2e9 / 5e9 + 65 * (hop + summing) + logits + token)


def test_a_tensor_split_takes_a_fast_link_and_cores_of_its_own():
    assert choose({"a": FAST, "b": FAST}, GIGABIT) == {"ab": 32}
    assert choose({"a": FAST, "b": FAST}, SLOW) == {"a": 32}
    assert choose({"a": FAST, "b": FAST}, SLOW, free=3e9) == {"a": 14, "b": 18}  # the output layer is worth three
    assert choose(dict.fromkeys("ab", FAST._replace(crowding=2)), BUS) == {"a": 32}


def test_each_message_costs_a_pause():
    tensor, pipeline = Layout(("a", "b"), (Stage(("a", "b"), 32),)), Layout(("a",), (Stage(("b",), 32),))
    plain, slow = (CostModel(LLAMA_8B, dict.fromkeys("ab", FAST._replace(pause=x)), lambda *_: BUS) for x in (0, 1))
    added = [1 / slow.forecast(layout).alone - 1 / plain.forecast(layout).alone for layout in (tensor, pipeline)]
    assert added == pytest.approx([65, 2])


def test_a_slow_device_is_left_out_or_gets_less():
    speeds = {"s": Speed(5e9), "a": FAST}
    assert choose(speeds, GIGABIT) == {"a": 32}
    assert choose(speeds | {"b": FAST}, GIGABIT) == {"ab": 32}
    # The fast one is filled with layers, all of which a token reads. Of the embedding it reads only a row.
    assert choose(speeds, SLOW, free={"a": 3e9, "s": 9e9}) == {"s": 8, "a": 24}
    batches = {"s": Speed(10e9, batch=8), "a": Speed(15e9, batch=8), "b": Speed(15e9, batch=8)}
    assert choose(batches, SLOW, slots=8) == {"a": 10, "b": 13, "s": 9}


def test_of_layouts_that_are_as_simple_the_fastest_wins():
    assert choose({"a": Speed(15.1e9, batch=2.1), "b": Speed(15e9, batch=2)}, Link(1, 1), slots=8) == {"b": 32}


def test_a_fast_device_behind_a_bad_link_is_left_out():
    def link(*pair):
        return Link(0.2, 1e6) if "f" in pair else SLOW

    assert choose({"f": Speed(20e9), "a": FAST, "b": FAST}, link, free=3e9).keys() == {"a", "b"}


def test_devices_of_one_host_split_tensors_and_hosts_make_a_pipeline():
    def link(a, b):
        return BUS if (a in "ab") == (b in "ab") else SLOW

    assert choose(dict.fromkeys("acbd", FAST), link, free=1.5e9) == {"ab": 14, "cd": 18}


def test_nothing_is_offered_that_does_not_fit():
    assert not choose({"a": FAST, "b": FAST}, BUS, free=2.3e9)
    layers = [LAYER * 3] * 8 + [LAYER / 3] * 24
    chosen = choose(dict.fromkeys("abcd", FAST), SLOW, free=4e9, layers=layers)
    assert sum(layers[: chosen["a"]]) + FRONT <= 4e9 and sum(chosen.values()) == 32


def test_64_devices_in_racks():
    def link(a, b):
        return BUS if a[0] == b[0] else SLOW

    speeds = {rack + str(number): FAST for number in range(8) for rack in "abcdefgh"}
    assert choose(speeds, link) == {"".join(f"a{number}" for number in range(8)): 32}
