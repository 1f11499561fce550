"""The checks of `tgd.ray`, which tests/test_ray.py runs apart from the network."""

import itertools
import os

import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from support.daemons import eventually, family, have_ended
from support.examples import load_example

import tgd


@pytest.fixture(scope="module")
def nodes():
    """The second node claims three GPUs, which Ray takes its word for."""
    small = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    local = Cluster(initialize_head=True, head_node_args=small | {"num_gpus": 0, "include_dashboard": False})
    try:
        local.add_node(num_gpus=3, **small)
        ray.init(local.address)
        yield
    finally:
        ray.shutdown()
        local.shutdown()


def daemons():
    return [process for process in family(os.getpid()) if is_rays_daemon(process)]


def is_rays_daemon(process):
    try:
        return "serve" in process.cmdline() and "tgd-ray-" in process.environ().get("TGD_HOME", "")
    except psutil.Error:
        return False


def test_each_node_gets_a_paired_daemon_which_ends_with_the_cluster(nodes):
    with tgd.ray.cluster(gpus=0, options=["--memory-limit", "64M"]) as cluster:
        a, b = cluster.devices
        assert (tgd.Tensor([1, 2], a).to(b).tolist(), b.memory_total) == ([1, 2], 64 << 20)
        started = daemons()
        assert len(started) == 2
        homes = [process.environ()["TGD_HOME"] for process in started]
        with pytest.raises(tgd.AuthError):
            tgd.connect(a.host)
    eventually(lambda: have_ended(started))
    assert not any(map(os.path.exists, homes))


def test_a_daemon_sees_only_the_gpus_that_ray_grants(nodes):
    # There are none in truth, so it is told to offer the CPU.
    with tgd.ray.cluster(gpus=2, options=["--devices", "cpu"]) as cluster:
        [daemon] = daemons()
        assert len(cluster.devices) == 1
        assert len(daemon.environ()["CUDA_VISIBLE_DEVICES"].split(",")) == 2
        with pytest.raises(tgd.HostLost, match="others hold the GPUs"):
            tgd.ray.cluster(wait=1)
    with pytest.raises(ValueError, match="the most is 3"):
        tgd.ray.cluster(gpus=4)
    with pytest.raises(tgd.DeviceError, match="abacus"):
        tgd.ray.cluster(gpus=1, options=["--devices", "abacus"])


class Replicated:
    """A copy of the net on each device, which takes its share of each batch."""

    def __init__(self, net, devices):
        self.net, self.devices = net, devices
        for tensor in tgd.nn.state.get_state_dict(net).values():
            tensor.shard_(devices)

    def __call__(self, images):
        return self.net(images.shard(self.devices, 0)).to(self.devices[0])


def test_the_digits_example_trains_on_both_nodes_as_it_does_on_one(nodes):
    digits = load_example("train_digits")
    data = digits.load_data()
    with tgd.ray.cluster(gpus=0, timeout=60) as cluster:
        tgd.Tensor.manual_seed(0)
        alone = list(itertools.islice(digits.train(digits.Net(), data), 10))
        assert cluster.stats()["peer_bytes"] == 0
        tgd.Tensor.manual_seed(0)
        model = Replicated(digits.Net(), cluster.devices)
        losses = list(digits.train(model, data))
        np.testing.assert_allclose(losses[:10], alone, rtol=1e-3)
        assert digits.accuracy(model, data) > 0.97
        gradients = sum(int(parameter.nbytes()) for parameter in tgd.nn.state.get_parameters(model))
        assert len(cluster.devices) == 2 and cluster.stats()["peer_bytes"] > len(losses) * gradients


def test_the_elastic_example_has_the_losses_of_one_host(nodes):
    example = load_example("elastic_training")
    with tgd.local() as alone:
        expected = [report.loss for report in example.train(alone, example.make_model(), 20)]
    with tgd.ray.cluster(gpus=0, timeout=60) as cluster:
        reports = list(example.train(cluster, example.make_model(), 20))
    assert {report.hosts for report in reports} == {2}
    np.testing.assert_allclose([report.loss for report in reports], expected, rtol=1e-4)
