"""Data-parallel training while its daemons are killed and started again."""

import contextlib
import itertools
import threading

import msgspec
import numpy as np
import psutil
import pytest
import torch
from support.daemons import eventually, have_ended, serving, spinning
from support.examples import load_example

import tgd
from tgd import Tensor, nn
from tgd.client.lazy.values import buffers_of

example = load_example("elastic_training")


class Fleet:
    """Daemons of the test's own, each of which comes back at the address that it had."""

    def __init__(self, stack, folder, count):
        self._stack, self._processes = stack, {}
        self.addresses = [f"ipc://{folder}/{number}" for number in range(count)]
        for number in range(count):
            self.start(number)

    def start(self, number, devices=1):
        flags = "--listen", self.addresses[number], "--cpu-devices", str(devices), "--cache-size", "0"
        self._processes[number] = psutil.Process(self._stack.enter_context(serving(*flags))[0].pid)

    def kill(self, number):
        processes = [self._processes[number], *self._processes[number].children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: have_ended(processes))


@contextlib.contextmanager
def fleet_of(count, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack, tmp_path_factory.mktemp("d"), count)
        yield fleet, stack.enter_context(tgd.connect(*fleet.addresses, timeout=3))


def undisturbed_losses(weights, steps):
    weights = [torch.tensor(weight, requires_grad=True) for weight in weights]
    optimizer, losses = torch.optim.Adam(weights, lr=0.003), []
    for step in range(steps):
        x, y = map(torch.tensor, example.batch(step))
        optimizer.zero_grad()
        (loss := (((x @ weights[0].T + weights[1]).tanh() @ weights[2].T + weights[3] - y) ** 2).mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


@pytest.mark.slow
def test_the_example_follows_pytorchs_curve_while_each_host_in_turn_is_killed_and_comes_back(tmp_path_factory):
    with fleet_of(3, tmp_path_factory) as (fleet, cluster):
        model, reports = example.make_model(), []
        weights = [tensor.numpy() for tensor in nn.state.get_parameters(model)]
        run = example.train(cluster, model, steps=1 << 30)

        def run_until(hosts):
            for report in run:
                reports.append(report)
                if report.hosts == hosts:
                    break
            reports.extend(itertools.islice(run, 5))

        run_until(3)
        for victims in ([0], [1, 2]):
            # From another thread, so that it falls at any point within a step.
            killer = threading.Thread(target=lambda victims=victims: list(map(fleet.kill, victims)))
            killer.start()
            run_until(3 - len(victims))
            killer.join()
            for victim in victims:
                fleet.start(victim)
            run_until(3)
        cluster.synchronize()
        assert len({model[0].weight.to(device).numpy().tobytes() for device in cluster.devices}) == 1
    steps = [report.step for report in reports]
    assert set(np.diff(steps)) <= {0, 1, 2}  # a step that one host has finished may be taken again, or go unreported
    early = [report for report in reports if report.step < 2000]  # rounding errors add up
    expected = undisturbed_losses(weights, early[-1].step + 1)[[report.step for report in early]]
    np.testing.assert_allclose([report.loss for report in early], expected, rtol=1e-2)
    assert early[-1].hosts == 3 and {report.hosts for report in early} == {1, 2, 3}


class Run:
    def __init__(self, devices, shard_state):
        self.weight = Tensor(np.arange(12, dtype=np.float32).reshape(6, 2), devices[0])
        self.optimizer = nn.optim.Adam([self.weight], lr=0.5, shard_state=shard_state)
        self.step = tgd.jit(self.plain_step)
        assert nn.replicate(self.weight, devices, self.optimizer)
        self.step(), self.step()

    def plain_step(self):
        self.optimizer.zero_grad()
        batch = Tensor.ones(4, 1, 1, device=self.weight.device).shard(self.weight.device, 0)
        loss = ((batch * self.weight).square().sum() / 4).backward()
        self.optimizer.step()
        return loss

    def state(self):
        return {name: t.numpy() for name, t in {"weight": self.weight, **self.optimizer.state_dict()}.items()}


def test_a_run_shrinks_to_the_hosts_that_live_and_grows_again(tmp_path_factory):
    with fleet_of(3, tmp_path_factory) as (fleet, cluster):
        a, b, c = cluster.devices
        assert cluster.reconnect() == (a, b, c)
        whole, sharded, only_there = Run([a, b, c], False), Run([a, b, c], True), Tensor([1.0], a).realize()
        # Replicas that are a step apart, as a host that dies while it sends can leave them.
        apart = Tensor([3.0], a).shard([a, b, c]).realize()
        buffers_of(apart._node)[2].write(np.float32([4]))
        before = whole.state()
        _, spin = spinning(a)
        cluster.synchronize()
        cluster.run([spin])  # so that the host dies in the middle of the next step
        whole.step()
        fleet.kill(0)
        with pytest.raises(tgd.HostLost):
            cluster.synchronize()
        assert cluster.reconnect() == (b, c)

        with pytest.raises(tgd.HostLost, match="from a checkpoint"):
            nn.replicate([whole.weight, only_there], [b, c])
        with pytest.raises(tgd.HostLost):
            nn.replicate(whole.weight, [a, b], whole.optimizer)
        assert whole.weight.device == (a, b, c)
        assert nn.replicate([whole.weight, apart], [b, c], whole.optimizer)
        assert apart.to(b).tolist() == apart.to(c).tolist()
        np.testing.assert_equal(whole.state(), before)
        assert not nn.replicate(sharded.weight, [b, c], sharded.optimizer)
        anew = {name: np.zeros_like(value) for name, value in before.items()} | {"lr": 0.5, "weight": before["weight"]}
        np.testing.assert_equal(sharded.state(), anew)
        assert whole.step().item() == sharded.step().item() == pytest.approx(np.square(before["weight"]).sum())

        fleet.start(0, devices=2)
        eventually(lambda: len(cluster.reconnect()) == 4)
        assert [device.host for device in cluster.devices] == [a.host, a.host, b.host, c.host]
        for run in (whole, sharded):
            before = run.state()
            assert nn.replicate(run.weight, cluster.devices, run.optimizer)
            np.testing.assert_equal(run.state(), before)
            assert run.step().item() == pytest.approx(np.square(before["weight"]).sum())
        assert "split along" in repr(sharded.optimizer.m[0]) and sharded.optimizer.m[0].device == cluster.devices
        cluster.synchronize()
        with pytest.raises(tgd.HostLost):
            only_there.item()


@pytest.mark.slow
def test_a_host_that_comes_back_without_the_picked_device_stays_out(tmp_path_factory, tmp_path, caplog):
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack, tmp_path_factory.mktemp("d"), 1)
        fleet.kill(0), fleet.start(0, devices=2)
        cluster = stack.enter_context(tgd.connect(f"{fleet.addresses[0]}#1", timeout=3))
        fleet.kill(0), fleet.start(0)
        eventually(lambda: not cluster.reconnect() and "without its device 1" in caplog.text)
        fleet.kill(0), fleet.start(0, devices=2)
        with tgd.profile(tmp_path / "trace.json", summary=False):
            eventually(cluster.reconnect)
            assert (Tensor([2.0], cluster.devices[0]) + 1).item() == 3


def test_values_are_not_taken_from_a_daemon_that_cannot_keep_them_through_a_loss(hosts, monkeypatch):
    old, new = sorted(hosts[:2], key=repr)
    weight = Tensor([1.0]).shard([old, new]).realize()
    buffers_of(weight._node)[0].write(np.float32([np.nan]))
    monkeypatch.setattr(old, "info", msgspec.structs.replace(old.info, takes_guard=False))
    nn.replicate(weight, hosts)
    assert [weight.to(device).item() for device in hosts] == [1, 1, 1]


def test_mistakes_with_replicate(hosts):
    weight = Tensor([1.0])
    for error, mistake in (
        (ValueError, lambda: nn.replicate(weight, [])),
        (TypeError, lambda: nn.replicate(weight, hosts[0])),
        (TypeError, lambda: nn.replicate(weight, hosts, [nn.optim.SGD([weight])])),
        (ValueError, lambda: nn.replicate(lambda x: x * weight, hosts)),
        (tgd.CaptureError, tgd.jit(lambda: nn.replicate(weight, hosts))),
    ):
        with pytest.raises(error):
            mistake()
