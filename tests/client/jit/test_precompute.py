"""`tgd.jit(precompute=True)` runs once what no argument affects, and still gives what the plain function gives."""

import gc

import numpy as np
import pytest

import tgd
from tgd import Tensor, Variable, nn

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("error::RuntimeWarning")]

X, W = (np.random.default_rng(rows).standard_normal((rows, 32), np.float32) for rows in (4, 32))


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-4, atol=1e-4)


def kernels(cluster, work):
    before = cluster.stats()["kernels"]
    work()
    return cluster.stats()["kernels"] - before


def test_work_on_weights_runs_once_and_again_however_they_change(cluster):
    w, x, traces = Tensor(W), Tensor(X), []

    @tgd.jit(precompute=True)
    def layer(x):
        traces.append(None)
        return x @ w.tanh().T

    halve = tgd.jit(lambda: w.assign(w / 2) is None)
    changes = [
        (lambda: None, W),
        (lambda: w.assign(w + 1), W + 1),
        (halve, (W + 1) / 2),
        (halve, (W + 1) / 4),  # in place, so that it keeps its node
        (lambda: w.buffer.write(-W), -W),
    ]
    for change, value in changes:
        change()
        assert_close(layer(x), X @ np.tanh(value).T)
        assert kernels(cluster, lambda: layer(x)) == 1
    assert len(traces) == 1
    assert kernels(cluster, lambda: tgd.jit(layer.__wrapped__)(x)) == 2


def test_what_changes_between_calls_is_not_precomputed():
    w, position = Tensor(W), Variable("position", 0, 31)

    def outcomes(wrap):
        count = Tensor([0.0])

        @wrap
        def step(at):
            count.assign(count + 1)
            return count.exp(), w[at].exp(), (Tensor.rand(3) + w[0, :3]).exp(), w.sum()

        Tensor.manual_seed(0)
        return [part.numpy() for at in (1, 5, 5) for part in step(position.bind(at))]

    for ours, plain in zip(outcomes(tgd.jit(precompute=True)), outcomes(lambda function: function)):
        np.testing.assert_allclose(ours, plain, rtol=1e-5)


def test_a_precomputed_result_is_the_callers_to_change():
    w = Tensor(W)
    doubled = tgd.jit(lambda: w * 2, precompute=True)
    result = doubled()
    result[0] = 7
    assert_close(result[0], np.full(32, 7))
    assert_close(doubled(), 2 * W)


def test_a_frozen_layer_is_precomputed_under_one_that_trains():
    def losses(wrap):
        frozen, trained = Tensor(W, requires_grad=False), Tensor(W / 8)
        optimizer = nn.optim.SGD([trained], lr=0.01)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = (x @ frozen.tanh() @ trained).square().mean().backward()
            optimizer.step()
            return loss

        return [step(Tensor(X)).item() for _ in range(3)]

    np.testing.assert_allclose(losses(tgd.jit(precompute=True)), losses(lambda function: function), rtol=1e-4)


def test_a_gradient_across_the_graph_is_still_refused():
    w = Tensor(W, requires_grad=True)
    with pytest.raises(tgd.CaptureError):
        tgd.jit(lambda x: x @ w.tanh(), precompute=True)(Tensor(X)).sum().backward()


def test_a_weight_from_a_file_takes_memory_once_for_all_graphs(cluster, tmp_path):
    tgd.save({"w": Tensor(W).half()}, tmp_path / "w.safetensors")
    gc.collect()
    before, w = cluster.stats()["memory_used"], tgd.load(tmp_path / "w.safetensors")["w"]
    layer = tgd.jit(lambda x: x @ w, precompute=True)
    for rows in (4, 1):
        assert_close(layer(Tensor(X[:rows])), X[:rows] @ W.astype(np.float16))
    assert cluster.stats()["memory_used"] - before == W.nbytes // 2
    del layer
    assert cluster.stats()["memory_used"] == before


def test_the_results_go_with_their_weights(cluster):
    class Layer:
        def __init__(self):
            self.w = Tensor(W)

        @tgd.jit(precompute=True)
        def __call__(self, x):
            return x @ self.w

    gc.collect()
    before = cluster.stats()["memory_used"]
    assert_close(Layer()(Tensor(X)), X @ W)
    assert cluster.stats()["memory_used"] == before


def test_a_write_to_a_buffer_that_it_reads_is_seen(cluster):
    buffer = cluster.devices[0].alloc(W.nbytes)
    layer = tgd.jit(lambda x: x @ Tensor.from_buffer(buffer, W.shape, "float32"), precompute=True)
    for value in (W, -W):
        buffer.write(value)
        assert_close(layer(Tensor(X)), X @ value)


@pytest.mark.parametrize("axis", [None, 1])
def test_weights_are_sharded_once(cluster, hosts, axis):
    w, x = Tensor(W), Tensor(X).shard(hosts[:2])
    layer = tgd.jit(lambda x: x @ w.shard(hosts[:2], axis), precompute=True)
    assert_close(layer(x), X @ W)
    before = cluster.stats()["peer_bytes"]
    assert_close(layer(x), X @ W)
    assert cluster.stats()["peer_bytes"] == before
