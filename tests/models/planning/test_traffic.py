"""The messages that the planner charges a token for, against those that real daemons count."""

import pytest
from support.daemons import eventually
from support.models import save_tiny_model

import tgd
from tgd.client.cluster.hosts import Host
from tgd.client.cluster.links import known_link
from tgd.client.cluster.routes import ETHERNET
from tgd.client.cluster.status import fetch_status
from tgd.models import Generator
from tgd.models.planning.costs import CostModel
from tgd.models.planning.planner import layout_of, workload_of


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_a_token_sends_what_the_planner_expects(split, tmp_path):
    save_tiny_model(tmp_path)
    with tgd.local(hosts=2) as cluster:
        generator = Generator(model := tgd.models.load(tmp_path, split=split))

        def totals(name):
            hosts = [Host.parse(device.host) for device in cluster.devices]
            return sum(status.totals[name] for status in fetch_status(hosts, 30))

        def after(tokens):
            assert len(list(generator.generate([4], tokens))) == tokens
            size = cluster.stats()["peer_bytes"]
            eventually(lambda: totals("peer_bytes") == size)
            return totals("peer_messages"), size

        counted = [c - b - (b - a) for a, b, c in zip(after(2), after(2), after(3))]
        costs = CostModel(workload_of(model, 1), {}, lambda *pair: known_link(*pair) or ETHERNET)
        assert counted == list(costs.traffic(layout_of(model))) and counted[0] >= 2
