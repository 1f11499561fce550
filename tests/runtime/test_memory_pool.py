from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.devices import SMALL

from tgd import OutOfMemory
from tgd.daemon.supervisor.memory_accounts import MemoryAccounts
from tgd.runtime.memory_pool import MemoryPool, block_size

MIB = 1 << 20


@pytest.fixture
def pool():
    return MemoryPool(
        SMALL,
        lambda size: SimpleNamespace(size=size, busy=False),
        partial(MemoryAccounts([SMALL.memory_total]).claim, "it", 0),
    )


@given(st.integers(0, 1 << 40))
def test_rounding_wastes_little(size):
    assert max(size, 1) <= block_size(size) <= size + max(256, size // 16)


def test_an_idle_block_is_reused_and_a_busy_one_is_passed_over(pool):
    block = pool.allocate(1000)
    pool.release(block, 1000)
    assert pool.allocate(990) is block
    block.busy = True
    pool.release(block, 990)
    assert pool.allocate(1000) is not block
    assert pool.used == 1000


def test_a_loop_gets_the_same_blocks_in_whatever_order_it_gave_them_back(pool):
    blocks, rounds = [pool.allocate(1000) for _ in range(3)], []
    for order in ((0, 1, 2), (2, 0, 1), (1, 0, 2)):
        for at in order:
            pool.release(blocks[at], 1000)
        blocks = [pool.allocate(1000) for _ in range(3)]
        rounds.append(list(map(id, blocks)))
    assert rounds[0] == rounds[1] == rounds[2]


def test_spare_blocks_never_cause_running_out(pool):
    blocks = [pool.allocate(16 * MIB) for _ in range(4)]
    with pytest.raises(OutOfMemory, match=r"0 bytes of 64\.0 MiB is free"):
        pool.allocate(1)
    for block in blocks:
        block.busy = True
        pool.release(block, 16 * MIB)
    assert pool.allocate(16 * MIB) is blocks[0]
    assert pool.allocate(32 * MIB).size == 32 * MIB
    with pytest.raises(OutOfMemory, match="one buffer"):
        pool.allocate(33 * MIB)
