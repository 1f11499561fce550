"""Errors and profiles name the line that made a value, not the one that read it."""

import inspect
import re

import pytest

import tgd
from tgd import Tensor


def here(operation):
    return f"{operation} (test_origins.py:{inspect.currentframe().f_back.f_lineno})"


def test_each_item_names_the_line_of_its_reduction_or_its_root(cluster):
    x = Tensor.empty(23, 29).realize()
    operand, first = (x * 2).exp(), here("exp")
    product, second = operand @ x.T, here("matmul")
    moved, third = (product + 1).relu().to(cluster.devices[2]), here("to")
    assert [item.origin for item in moved.schedule()] == [first, second, third]


def test_the_parts_of_a_sharded_value_name_its_line(hosts):
    x = Tensor.empty(24, 31).shard(hosts, 0).realize()
    total, line = x.sum(0), here("sum")
    assert {item.origin for item in total.schedule()} == {line}


@pytest.mark.parametrize("is_temporary", [False, True])
@pytest.mark.parametrize("wrap", [lambda function: function, tgd.jit], ids=["eager", "jit"])
def test_memory_that_runs_out_names_the_line_of_its_value(cluster, wrap, is_temporary):
    rows, lines = cluster.devices[0].info.max_allocation // 4096 + 1, []

    def compute(x):
        large, line = x.expand(rows, 1024).contiguous(), here("expand")
        lines.append(line)
        return large[::rows] + 1 if is_temporary else large

    result = wrap(compute)(Tensor.empty(1024).realize()).realize()
    with pytest.raises(tgd.OutOfMemory, match=re.escape(lines[0])):
        result[0].numpy()


def test_lines_do_not_keep_equal_graphs_apart(cluster):
    x = Tensor.empty(37).realize()
    first = x.sin()
    assert x.sin().uop is first.uop
    [item] = first.schedule()
    assert [item.program] == [other.program for other in Tensor.empty(37).realize().sin().schedule()]
