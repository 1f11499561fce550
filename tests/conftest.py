import os

import pytest
from hypothesis import HealthCheck, settings

import tgd

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """Keeps every test, and every process that one starts, away from the user's keys, aliases, caches and hosts."""
    os.environ["TGD_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ.pop("TGD_HOSTS", None)


@pytest.fixture(scope="session")
def cluster():
    """Three real daemons with two devices each. It is the default cluster wherever a test opens no other."""
    with tgd.local(hosts=3, devices=2) as shared:
        yield shared


@pytest.fixture
def hosts(cluster):
    """One device on each host."""
    return cluster.devices[::2]
