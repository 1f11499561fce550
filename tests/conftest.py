import contextlib
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from support.daemons import serving
from support.devices import as_gpu
from support.draws import reseed

import tgd

# PyTorch's threads spin while they wait for each other, which takes minutes when other tests have the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A job in the background has Ctrl-C ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="what the shared cluster runs on, as for `tgd serve --devices`, such as gpu")
    parser.addoption("--as-gpu", action="store_true", help="has the shared cluster's CPUs pass for GPUs")


def pytest_runtest_setup(item):
    reseed(item.nodeid)
    if item.get_closest_marker("cpu") and (item.config.getoption("device") or item.config.getoption("as_gpu")):
        pytest.skip("it is about the kernels that a CPU gets")


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """Keeps every test, and every process that one starts, away from the user's keys, aliases, caches and hosts."""
    os.environ["TGD_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ.pop("TGD_HOSTS", None)


@pytest.fixture(scope="session")
def cluster(request):
    """Three real daemons with two devices each. It is the default cluster wherever a test opens no other."""
    with contextlib.ExitStack() as stack:
        if word := request.config.getoption("device"):
            flags = "--listen", "127.0.0.1:0", "--insecure", "--cache-size", "0", "--devices", f"{word},{word}"
            addresses = [stack.enter_context(serving(*flags))[1] for _ in range(3)]
            yield stack.enter_context(tgd.connect(*(f"{address}#0,1" for address in addresses), timeout=60))
        else:
            cluster = stack.enter_context(tgd.local(hosts=3, devices=2))
            for device in cluster.devices if request.config.getoption("as_gpu") else ():
                device.info = as_gpu(device.info)
            yield cluster


@pytest.fixture
def hosts(cluster):
    """One device on each host."""
    return cluster.devices[::2]
