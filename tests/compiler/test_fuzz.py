"""Random graphs with random options: against NumPy on the device, and under Oclgrind."""

from collections import Counter

import msgspec
import numpy as np
import pytest
from support.devices import compiling_with
from support.fuzz import Graph, RandomOptions
from support.oclgrind import complaints, launch_of, needs_oclgrind

from tgd import Tensor, opt_in

BATCH = 20  # graphs, whose kernels are built as one program


def check_batch(device, number):
    """Returns how often each option was used."""
    graphs, policy = [Graph(seed) for seed in range(number * BATCH, (number + 1) * BATCH)], RandomOptions(number)
    with opt_in(images=True), compiling_with(device, policy):
        Tensor.realize(*(graph.tensor for graph in graphs))
        for at, graph in enumerate(graphs):
            label, scale = f"seed {number * BATCH + at}: {graph.trace}", 1 + np.abs(graph.value).max()
            np.testing.assert_allclose(graph.tensor.numpy(), graph.value, 0, 2e-5 * scale, err_msg=label)
    return Counter(opt.op.name for kernel in policy.compiled.values() for opt in kernel.opts)


def simulate_batch(device, number, count=BATCH):
    graphs = [Graph(seed) for seed in range(number * BATCH, number * BATCH + count)]
    policy = RandomOptions(-number)
    with compiling_with(device, lambda ast, info: policy(ast, msgspec.structs.replace(info, native=None))):
        items = Tensor.schedule(*(graph.tensor for graph in graphs))
    launches = [launch_of(item, policy.compiled[item.name]) for item in items if item.program]
    assert launches and not complaints(launches)


def test_random_graphs_with_random_options(cluster):
    used = sum((check_batch(cluster.devices[0], number) for number in range(2)), Counter())
    assert used.keys() >= {"UPCAST", "UNROLL", "LOCAL", "LOOP", "GROUP", "GROUPTOP", "STAGE", "PADTO", "SWAP"}


@needs_oclgrind
def test_they_have_no_races_and_stay_in_bounds(cluster):
    simulate_batch(cluster.devices[0], 0, count=8)


@needs_oclgrind
@pytest.mark.parametrize(("statement", "word"), [("x[0] = i;", "data race"), ("x[i + 1] = 0;", "Invalid write")])
def test_oclgrind_would_tell(statement, word):
    source = f"__kernel void bad(__global int *x) {{ int i = get_global_id(0); {statement} }}"
    assert word in complaints([(source, "bad", [("<i4", 8)], (8,), (4,))])


@pytest.mark.slow
@pytest.mark.parametrize("number", range(2, 100))
def test_many_random_graphs(cluster, number):
    check_batch(cluster.devices[0], number)


@pytest.mark.slow
@needs_oclgrind
@pytest.mark.parametrize("number", range(1, 16))
def test_many_under_oclgrind(cluster, number):
    simulate_batch(cluster.devices[0], number)
