"""A jitted function's threads take part in its capture, or are refused."""

import contextlib
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest

import tgd
from tgd import CaptureError, Tensor

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.mark.parametrize("work", [lambda x: x * 2, Tensor.numpy, Tensor.realize, tgd.jit(lambda x: x * 2)])
def test_a_tensor_that_is_handed_to_another_thread_is_refused(pool, work):
    for wait in ("result", "exception"):  # the second would hide the thread's error
        with pytest.raises(CaptureError, match=r"another thread.*copy_context"):
            tgd.jit(lambda x, wait: getattr(pool.submit(work, x), wait)() and None)(Tensor([1.0]), wait)


def test_threads_that_are_given_the_context_are_captured(pool):
    w, runs = Tensor([10.0]), []

    @tgd.jit
    def both(x):
        runs.append(None)
        parts = [pool.submit(contextvars.copy_context().run, lambda k: x * w + k, k) for k in (2, 3)]
        return sum(part.result() for part in parts)

    assert [both(Tensor([value])).item() for value in (1.0, 2.0)] == [25, 45] and len(runs) == 1


def test_a_context_that_outlives_the_capture_is_refused():
    contexts, x = [], Tensor([1.0])
    tgd.jit(lambda: contexts.append(contextvars.copy_context()))()
    with pytest.raises(CaptureError, match="after its end"):
        contexts[0].run(lambda: x + 1)


def test_what_a_failed_capture_leaves_is_usable_unless_it_needs_the_arguments():
    kept = []
    with contextlib.suppress(CaptureError):
        tgd.jit(lambda x: kept.extend([Tensor([7.0]), x * 2]) or x.item())(Tensor([1.0]))
    assert kept[0].item() == 7
    with pytest.raises(CaptureError, match="left over"):
        kept[1].item()


def test_another_thread_can_read_an_arguments_shape_and_a_constants_value(cluster):
    @tgd.jit
    def scale(x):
        factor = Tensor([3.0])
        return x * pool.submit(lambda: factor.item() * len(x) * x.dtype.itemsize).result()

    with ThreadPoolExecutor(1) as pool:
        assert [scale(Tensor([value])).item() for value in (1.0, 2.0)] == [12, 24]
