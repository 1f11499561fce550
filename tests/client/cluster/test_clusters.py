"""Opening and closing clusters, and what happens when a process dies."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.daemons import eventually, family, have_ended, python, serving, spinning

import tgd
from tgd import ExecItem, Tensor


def test_a_local_cluster_is_the_default_and_leaves_nothing_behind(cluster):
    before = set(family(os.getpid()))
    with tgd.local(hosts=2) as inner:
        started = set(family(os.getpid())) - before
        x = Tensor([1.0, 2.0])
        assert x.device is inner.devices[0]
        inner.run([spinning(inner.devices[1])[1]])
    assert len(started) == 4
    assert have_ended(started)
    assert not os.path.exists(os.path.dirname(x.device.host.removeprefix("ipc://")))
    assert Tensor([1.0]).device is cluster.devices[0]
    with pytest.raises(tgd.Error, match="closed"):
        x.numpy()


def test_no_daemon_outlives_a_killed_client():
    with python(
        "import tgd, time; c = tgd.local(hosts=2); print(c.devices[0].host, flush=True); time.sleep(99)"
    ) as client:
        folder = os.path.dirname(client.stdout.readline().removeprefix("ipc://"))
        started = family(client.pid)
        client.kill()
    assert len(started) == 4
    eventually(lambda: have_ended(started))
    assert not os.path.exists(folder)


def test_with_no_cluster_a_private_daemon_serves_and_the_client_loads_no_driver():
    script = "import sys; from tgd import Tensor; print((Tensor([1.0, 2.0]) * 2).tolist(), 'pyopencl' in sys.modules)"
    assert python(script, TGD_HOSTS="").communicate()[0] == "[2.0, 4.0] False\n"


def test_tgd_hosts_names_the_default_cluster():
    with serving("--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "3") as (_, address):
        script = "from tgd import Tensor; print(Tensor([1]).device)"
        assert python(script, TGD_HOSTS=f"{address}#2,0").communicate()[0] == f"{address}#2\n"
        with pytest.raises(ValueError, match="no device 3"):
            tgd.connect(f"{address}#3")


def test_an_absent_daemon_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(tgd.HostLost, match=address):
            tgd.connect(address, timeout=0.3)


def test_transfers_end_while_an_unrelated_kernel_runs():
    with tgd.local(hosts=2) as cluster:
        a, b = cluster.devices
        data = np.random.default_rng(0).bytes(20 << 20)
        source, far, back = a.alloc(len(data)), b.alloc(len(data)), a.alloc(len(data))
        source.write(data)
        cluster.run([spinning(a)[1], ExecItem.copy(far, source), ExecItem.copy(back, far)])
        assert back.read() == data


INTERRUPTED = """
import os, random, signal, threading, time, numpy as np, tgd
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
from tgd import Tensor
a, b = tgd.local(hosts=2).devices
count, large, pick = Tensor([0, 0]), np.zeros(1 << 20), random.Random(0)

def work():
    count[1:] = (count[1:].to(b) + 2).to(a)
    count.assign(count.flip(0)).tolist(), Tensor(large).numpy()

work()
caught = 0
while caught < 60:
    try:
        (timer := threading.Timer(pick.uniform(0.005, 0.03), os.kill, (os.getpid(), signal.SIGINT))).start()
        # Python itself drops an interrupt that lands in a finalizer, so this does not wait for it for ever.
        while not timer.finished.is_set():
            work()
        time.sleep(0.01)
    except KeyboardInterrupt:
        caught += 1
before = sum(count.tolist())
work()
print(sum(count.tolist()) - before, before % 2)
"""


def test_ctrl_c_leaves_a_cluster_usable():
    assert python(INTERRUPTED).communicate()[0] == "2 0\n"


def test_an_error_outlasts_a_synchronize_that_nobody_waited_for(cluster):
    device = cluster.devices[0]
    device.alloc(device.info.max_allocation + 1)
    with cluster._pool.lock:
        device._connection.sync(wait=True)
    with pytest.raises(tgd.OutOfMemory):
        cluster.synchronize()


FORKED = """
import os, threading, tgd
cluster = tgd.local()
x = tgd.Tensor([1, 2]).realize()
with cluster._pool.lock:  # as if the keep-alive thread had it
    thread = threading.Thread(target=lambda: os.fork() or child())
    def child():
        for use in (x.tolist, (x + 1).tolist, cluster.synchronize, lambda: tgd.Tensor([3]).tolist()):
            try:
                use()
            except tgd.Error as error:
                print("fork" in str(error), flush=True)
        cluster.close()
        with tgd.local():
            print(tgd.Tensor([4]).tolist(), flush=True)
        os._exit(0)
    thread.start(), thread.join(), os.wait()
print(x.tolist())
"""


def test_a_forked_child_is_told_to_connect_again_and_leaves_its_parent_alone():
    assert python(FORKED).communicate()[0] == "True\n" * 4 + "[4]\n[1, 2]\n"


def test_threads_share_a_cluster(hosts):
    def work(seed):
        values = np.random.default_rng(seed).integers(0, 999, 600_000, np.int32)
        x = Tensor(values, hosts[seed % 3])
        for step in range(10):
            x = (x + 1).to(hosts[(seed + step) % 3]).realize()
        return np.array_equal(x.numpy(), values + 10)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(12)))


def test_hosts_that_are_introduced_long_before_their_first_transfer():
    with tgd.local(hosts=2, timeout=0.5) as cluster:
        x, y = (device.alloc(4) for device in cluster.devices)
        graph = cluster.capture([ExecItem.copy(y, x)])
        x.write(b"data")
        x.read()
        time.sleep(0.8)
        graph.replay()
        assert y.read() == b"data"


@pytest.mark.parametrize(
    "hosts", [(), ("a b",), ("gpu:99999",), ("gpu#x",), ("[::g]",), ("gpu..1",), ("127.0.0.1:1", "tgd://127.0.0.1:1")]
)
def test_a_bad_address_is_refused(hosts):
    with pytest.raises(ValueError):
        tgd.connect(*hosts)
