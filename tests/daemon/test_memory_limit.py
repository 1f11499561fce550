import pytest
from support.daemons import assert_refused, run_tgd, serving

import tgd

MIB = 1 << 20


def use(cluster, size):
    buffer = cluster.devices[0].alloc(size)
    buffer.view(0, 1).read()
    return buffer


def test_the_limit_holds_for_all_clients_together_and_spare_memory_is_given_up():
    with (
        serving("--listen", "127.0.0.1:0", "--insecure", "--memory-limit", "64M") as (_, address),
        tgd.connect(address) as first,
    ):
        assert first.devices[0].memory_total == 64 * MIB
        held = use(first, 40 * MIB)
        with tgd.connect(address) as second:
            refusal = r"cannot hold 32\.0 MiB for alloc \(test_memory_limit.py:10\); 24\.0 MiB of 64\.0 MiB is free"
            with pytest.raises(tgd.OutOfMemory, match=refusal):
                use(second, 32 * MIB)
            assert second.devices[0].memory_free == 24 * MIB
            held.free()
            first.synchronize()
            held = use(second, 60 * MIB)
        assert use(first, 64 * MIB).size == 64 * MIB


@pytest.mark.parametrize("size", ["lots", "0", "-1G", "3X"])
def test_a_bad_size_is_refused(size):
    assert_refused(run_tgd("serve", f"--memory-limit={size}"), "not a size")
