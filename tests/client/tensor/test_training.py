"""`Tensor.train()` holds for its own block and thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tgd import Tensor


def test_blocks_that_overlap_on_two_threads_do_not_meet(cluster):
    entered, leave = threading.Event(), threading.Event()

    @Tensor.train()
    def trainer():
        entered.set()
        assert leave.wait(60)
        return Tensor.training

    with ThreadPoolExecutor(1) as pool:
        with Tensor.train():
            result = pool.submit(trainer)
            assert entered.wait(60)
        evaluated = Tensor.ones(8).dropout(0.5)
        leave.set()
        assert result.result() is True
    assert evaluated.tolist() == [1] * 8 and Tensor.training is False


def test_setting_the_mode_lasts_for_its_block_or_else_for_all_threads():
    with ThreadPoolExecutor(1) as pool:
        with mock.patch.object(Tensor, "training", True):
            with Tensor.train(False):
                assert (Tensor.training, pool.submit(lambda: Tensor.training).result()) == (False, True)
            assert Tensor.training
        with Tensor.train(False):
            Tensor.training = True
            assert (Tensor.training, pool.submit(lambda: Tensor.training).result()) == (True, False)
    assert not Tensor.training
