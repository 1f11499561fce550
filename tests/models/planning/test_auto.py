"""`split="auto"` and `tgd plan` on real daemons, against transformers."""

import contextlib
import json
import queue

import pytest
from support.daemons import assert_refused, eventually, family, run_tgd, serving
from support.models import greedy, save_tiny_model

import tgd
from tgd.cli.plan_report import describe
from tgd.client.cluster.links import Link
from tgd.client.cluster.measurements import recall, remember
from tgd.models import Generator
from tgd.models.loading import Loader, Room
from tgd.models.planning import planner
from tgd.models.planning.costs import Forecast, Speed
from tgd.models.serving.deployment import Limits
from tgd.models.serving.requests import Request
from tgd.models.serving.service import Service

PROMPT = [4, 5, 6]
NEAR, FAR = Link(1e-9, 1e15), Link(1e-4, 1e9)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny_model(folder, num_hidden_layers=4)


@pytest.fixture
def pretend(monkeypatch):
    """Puts made-up measurements in the place of real ones: devices of one host are near each other."""

    def pretend(speed_of):
        monkeypatch.setattr(planner, "measure_speeds", lambda free, *_: {device: speed_of(device) for device in free})
        monkeypatch.setattr(planner, "measure_links", lambda *_: None)
        monkeypatch.setattr(planner, "_link", lambda a, b: NEAR if a.host == b.host else FAR)

    return pretend


def test_it_measures_once_and_leaves_nothing_behind(cluster, hosts, tiny):
    before = cluster.stats()
    first = Loader(tiny[0]).plan(hosts[:2], Room(48)).costs.speeds
    measured = cluster.stats()
    assert measured["kernels"] > before["kernels"] and measured["memory_used"] <= before["memory_used"]
    assert Loader(tiny[0]).plan(hosts[1::-1], Room(48)).costs.speeds == first
    after = cluster.stats()
    assert (after["kernels"], after["peer_bytes"]) == (measured["kernels"], measured["peer_bytes"])
    model = tgd.models.load(tiny[0], hosts[:2], split="auto")
    assert list(Generator(model).generate(PROMPT, 8)) == greedy(tiny[1], PROMPT, 8)


@pytest.mark.slow
def test_a_pipeline_of_tensor_splits_gives_the_same_tokens(cluster, tiny, pretend):
    pretend(lambda _: Speed(1e6, batch=8))
    model = Loader(tiny[0], split="auto").load(cluster.devices[:4], Room(48, slots=8))
    assert {block.device for block in model.blocks} <= {cluster.devices[:2], cluster.devices[2:4]}
    assert planner.layout_of(model).kind == "mix"
    assert list(Generator(model).generate(PROMPT, 8)) == greedy(tiny[1], PROMPT, 8)


@pytest.mark.slow
def test_a_model_that_no_one_device_holds_is_spread_and_one_too_large_is_refused(tmp_path):
    reference = save_tiny_model(tmp_path, hidden_size=256, intermediate_size=1024, num_hidden_layers=6)
    flags = "--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1", "--memory-limit"
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(serving(*flags, limit))[1] for limit in ("64K", "18M", "18M")]
        cluster = stack.enter_context(tgd.connect(*addresses))
        with pytest.raises(tgd.OutOfMemory, match=r"needs .* free"):
            tgd.models.load(tmp_path, cluster.devices[:2], split="auto")
        assert not cluster.stats()["kernels"]
        model = tgd.models.load(tmp_path, split="auto")
        assert set(planner.layout_of(model).devices) == set(cluster.devices[1:])
        assert list(Generator(model).generate(PROMPT, 4)) == greedy(reference, PROMPT, 4)


def test_the_fastest_host_that_was_left_out_takes_over(tiny, pretend):
    with contextlib.ExitStack() as stack:
        processes, addresses = zip(*(stack.enter_context(serving()) for _ in range(4)))
        pretend(lambda device: Speed(1e9 * 3 ** addresses.index(device.host)))
        service = Service(Loader(tiny[0], split="auto"), Limits(1), lambda: tgd.connect(*addresses))
        stack.enter_context(service)
        assert service.status().devices == (f"{addresses[3]}#0",)
        processes[2].kill()  # one that has no part in the model is not missed
        eventually(lambda: service._deployment.has_lost_a_host)
        doomed, heard = [processes[3], *family(processes[3].pid)], queue.SimpleQueue()

        def strike(token):
            heard.put(token)
            while doomed:
                doomed.pop().kill()

        service.submit(Request(PROMPT, 20), strike)
        assert [heard.get(timeout=120).id for _ in range(20)] == greedy(tiny[1], PROMPT, 20)
        assert (service.status().recoveries, service.status().devices) == (1, (f"{addresses[1]}#0",))


def test_the_command_shows_what_it_measured_and_chose(hosts, tiny):
    command = "plan", tiny[0], "--hosts", ",".join(map(str, hosts[:2]))
    plan = json.loads(run_tgd(*command, "--json").stdout)
    assert [device["host"] for device in plan["devices"]] == [device.host for device in hosts[:2]]
    assert all(device["weight_bytes_s"] > 0 and device["memory_free"] > 0 for device in plan["devices"])
    assert sum(stage["layers"] for stage in plan["stages"]) == 4
    [link] = plan["links"]
    text = run_tgd(*command).stdout
    assert f"{link['delay_s'] * 1e3:.2f} ms" in text and f"{plan['expected_tok_s']:,.1f} tok/s" in text
    assert all(f"{each['device']} is left out" in text for each in plan["devices"] if each["left_out"])


def test_measuring_again_also_forgets_what_other_plans_would_use(hosts, tiny):
    remember("speeds", ("of another model",), (1.0,))
    assert run_tgd("plan", tiny[0], "--hosts", hosts[0], "--measure").returncode == 0
    assert len(recall("speeds")) == 1 and ("of another model",) not in recall("speeds")


def test_a_device_that_would_add_a_little_speed_is_said_to(cluster, hosts, tiny, pretend):
    pretend(lambda _: Speed(1e9))
    plan = Loader(tiny[0]).plan(hosts[:2], Room(48))
    faster = Forecast(*(1.03 * rate for rate in plan.chosen.forecast))
    plan = plan._replace(others=[option._replace(forecast=faster) for option in plan.others])
    [reason] = filter(None, (each["left_out"] for each in describe("tiny", plan, cluster)["devices"]))
    assert "only 3.0% faster" in reason


@pytest.mark.slow
def test_the_commands_take_auto_and_refuse_what_contradicts_it(hosts, tiny):
    flags = "--hosts", ",".join(map(str, hosts[:2])), "--split", "auto"
    report = json.loads(run_tgd("generate", tiny[0], "w0 w1 w2", "--max-tokens", 4, "--json", *flags).stdout)
    assert report["token_ids"] == greedy(tiny[1], PROMPT, 4)
    assert_refused(run_tgd("chat", tiny[0], "--layers", "2,2", *flags), "layers", "auto")
    assert_refused(run_tgd("plan", tiny[0], "--slots", 0), "slots")
