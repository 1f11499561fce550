"""Opening and closing clusters, and what happens when a process dies."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from support.daemons import eventually, family, have_ended, serving

import tgd
from tgd import ExecItem, Tensor

SPIN = "__kernel void spin(__global volatile int *x) { while (x[0] == 0) {} }"


def spinning(device):
    """A buffer, and a kernel on it that never ends."""
    flag = device.alloc(4)
    flag.write(bytes(4))
    return flag, ExecItem.kernel(device.compile(SPIN), "spin", [flag], global_size=(1,))


def python(script, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, env=os.environ | environment
    )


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


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_host_fails_what_waits_for_it_and_nothing_else(blow):
    with serving() as (_, healthy), serving() as (victim, doomed), tgd.connect(healthy, doomed, timeout=2) as cluster:
        a, b = cluster.devices
        safe, waiting = Tensor([1, 2], a), a.alloc(4)
        flag, spin = spinning(b)
        cluster.run([spin, ExecItem.copy(waiting, flag)])
        engines = family(victim.pid)
        victim.send_signal(blow)
        for wait in (waiting.read, flag.read, cluster.synchronize):
            with pytest.raises(tgd.HostLost, match=doomed):
                wait()
        assert safe.tolist() == [1, 2]
        victim.kill()
        eventually(lambda: have_ended(engines))


def test_a_restarted_daemon_is_not_taken_for_the_old_one(tmp_path_factory):
    listen = ("--listen", f"ipc://{tmp_path_factory.mktemp('s')}/d")
    with serving(*listen) as (first, address), tgd.connect(address, timeout=60):
        x = Tensor([1, 2]).realize()
        first.kill()
        first.wait()
        with serving(*listen), pytest.raises(tgd.HostLost, match="restarted"):
            x.numpy()


def test_a_long_kernel_is_no_fault_and_a_crash_costs_only_its_client():
    with serving() as (daemon, address), tgd.connect(address, timeout=1) as bystander:
        kept = Tensor([1, 2]).realize()
        bystander.run([spinning(bystander.devices[0])[1]])
        with tgd.connect(address) as culprit:
            [device] = culprit.devices
            crash = device.compile("__kernel void f(__global int *x, long far) { x[far] = 1; }")
            culprit.run([ExecItem.kernel(crash, "f", [device.alloc(4), np.int64(1 << 55)], global_size=(1,))])
            with pytest.raises(tgd.DeviceError, match=address):
                culprit.synchronize()
        time.sleep(1.5)
        assert kept.tolist() == [1, 2]
        assert daemon.poll() is None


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


def test_hosts_that_are_introduced_long_before_their_first_transfer():
    with tgd.local(hosts=2, timeout=0.5) as cluster:
        x, y = (device.alloc(4) for device in cluster.devices)
        graph = cluster.capture([ExecItem.copy(y, x)])
        x.write(b"data")
        x.read()
        time.sleep(0.8)
        graph.replay()
        assert y.read() == b"data"


def test_a_silent_clients_engine_ends_with_its_lease():
    with serving() as (daemon, address):
        with python(
            f"import tgd, time; c = tgd.connect({address!r}, lease=1); print(flush=True); time.sleep(99)"
        ) as client:
            client.stdout.readline()
            engine = min(family(daemon.pid), key=psutil.Process.create_time)
            time.sleep(1.5)
            assert not have_ended([engine])
            client.kill()
        eventually(lambda: have_ended([engine]))


@pytest.mark.parametrize("hosts", [(), ("a b",), ("gpu:99999",), ("gpu#x",), ("127.0.0.1:1", "tgd://127.0.0.1:1")])
def test_a_bad_address_is_refused(hosts):
    with pytest.raises(ValueError):
        tgd.connect(*hosts)
