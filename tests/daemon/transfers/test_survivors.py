"""What is left on the other hosts when one dies."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.daemons import family, spinning

import tgd
from tgd import Tensor, nn


def data_parallel(a, b):
    weight = Tensor([1.0, 2.0]).shard([a, b])
    optimizer, x = nn.optim.Adam([weight], lr=0.5), Tensor([[1.0, 2.0], [3.0, 4.0]]).shard([a, b], 0).realize()
    count = Tensor(0).shard([a, b])  # the gradients need its new value before they can be sent

    def step():
        optimizer.zero_grad()
        loss = (x * weight * count.assign(count + 1)).sum().backward()
        optimizer.step()
        return loss

    return step, {"weight": weight, "count": count} | nn.state.get_state_dict(optimizer._state())


def without_exchange(a, b):
    count = Tensor([0, 1]).shard([a, b])
    return lambda: count.assign(count + 1) * 2, {"count": count}


def not_in_place(a, b):
    mine, theirs = Tensor([0, 1], b), Tensor([1, 1], a)
    return lambda: mine.replace(mine.flip(0) + theirs.to(b)) * 2, {"mine": mine}


def sent_on(a, b):
    """The update is sent to a third host, which must not take the old value for it."""
    c = tgd.Cluster.of(a).devices[2]
    ones, middle, last = Tensor([1, 1], a), Tensor([0, 1], b), Tensor([0, 0], c)
    return lambda: last.assign(last + middle.assign(middle + ones.to(b)).to(c)) * 2, {"middle": middle, "last": last}


STEPS = [data_parallel, without_exchange, not_in_place, sent_on]


@pytest.fixture(scope="module")
def wreck():
    """The first of three hosts has died, with steps under way."""
    with tgd.local(hosts=3, timeout=3) as cluster:
        a, b, _ = cluster.devices
        replicated, runs = Tensor([1.0, 2.0]).shard([a, b]).realize(), {}
        unspread = Tensor([3.0], b).shard([a, b])
        for make in STEPS:
            function, state = make(a, b)
            (step := tgd.jit(function))(), step()
            runs[make] = SimpleNamespace(step=step, state=state, before={k: t.numpy() for k, t in state.items()})
        total, batch = Tensor([5], b), Tensor([1], a)
        (add := tgd.jit(lambda x: total.assign(total + x)))(batch.to(b))
        # The host takes this step, and dies in the middle of it.
        _, spin = spinning(a)
        cluster.synchronize()
        cluster.run([spin])
        midway = runs[data_parallel].step()
        a.memory_free  # noqa: B018 (so it has got that far)
        [daemon] = [process for process in family(os.getpid()) if a.host in process.cmdline()]
        for process in (*daemon.children(), daemon):
            process.kill()
        for run in runs.values():
            run.results = [run.step(), run.step()]
        runs[data_parallel].results.append(midway)
        add(batch.to(b))
        yield SimpleNamespace(cluster=cluster, replicated=replicated, unspread=unspread, runs=runs, total=total)


def test_a_replica_is_read_saved_and_moved_from_a_host_that_lives(wreck, tmp_path):
    (_, b, c), w = wreck.cluster.devices, wreck.replicated
    assert w.tolist() == w.to(c).tolist() == w.shard([c, b]).tolist() == [1, 2]
    assert (w * 2).sum().item() == 6
    tgd.save({"w": w, "lazy": w + 1, "unspread": wreck.unspread}, tmp_path / "rescue.safetensors")
    saved = {name: array.tolist() for name, array in load_file(tmp_path / "rescue.safetensors").items()}
    assert saved == {"w": [1, 2], "lazy": [2, 3], "unspread": [3]}


@pytest.mark.parametrize("make", STEPS)
def test_steps_under_way_fail_later_ones_are_refused_and_the_state_is_as_it_was(wreck, make):
    run = wreck.runs[make]
    for result in run.results:
        with pytest.raises(tgd.HostLost):
            result.numpy()
    with pytest.raises(tgd.HostLost):
        run.step()
    np.testing.assert_equal({name: tensor.numpy() for name, tensor in run.state.items()}, run.before)


def test_a_step_on_one_host_outlives_the_loss_of_its_input(wreck):
    assert wreck.total.tolist() == [6]
