import itertools
import json
import os
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np
import pytest
from support.daemons import secure, spinning

import tgd
from tgd import ExecItem, Tensor
from tgd.client.cluster.events.host_names import short_names, shortened
from tgd.client.cluster.events.recorder import ClockOffset, Event, EventRecorder
from tgd.client.cluster.events.replays import Replays, StepInfo
from tgd.client.profiling.summary import summarize
from tgd.client.profiling.tables import tabulate
from tgd.client.profiling.timeline import Timeline
from tgd.runtime.events import Kind, Row
from tgd.runtime.items import Estimates

BUSY = "__kernel void busy(__global volatile int *x, int n) { for (int i = 0; i < n; i++) x[0] += i; }"


class Trace:
    def __init__(self, path):
        document = json.loads(path.read_text())
        self.events, self.own = document["traceEvents"], document["tgd"]
        self.slices = self.of("X")
        self.pids = {e["args"]["name"]: e["pid"] for e in self.of("M") if e["name"] == "process_name"}
        self.summary = self.own["summary"]

    def of(self, phase):
        return [event for event in self.events if event["ph"] == phase]

    def named(self, start):
        return [event for event in self.slices if event["name"].startswith(start)]

    def transfers(self):
        """The slices that each arrow joins."""
        at = {(e["pid"], e["tid"], e["ts"], e["name"].split()[0]): e for e in self.slices}
        ends = {e["id"]: e for e in self.of("f") if e["bp"] == "e"}
        for start in self.of("s"):
            pair = zip((start, ends[start["id"]]), ("send", "receive"))
            yield [at[e["pid"], e["tid"], e["ts"], word] for e, word in pair]

    def assert_nested(self):
        tracks = defaultdict(list)
        for event in self.slices:
            tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        for track in tracks.values():
            assert not any(a < c < b < d for (a, b), (c, d) in itertools.combinations(sorted(track), 2))


def busy(device, count):
    return ExecItem.kernel(device.compile(BUSY), "busy", [device.alloc(4), np.int32(count)], global_size=(1,))


def test_every_entry_of_every_replay_is_there_with_its_figures_and_its_line(cluster, hosts, tmp_path, capsys):
    line = sys._getframe().f_lineno + 1
    step = tgd.jit(lambda x: (x @ x).to(hosts[1]).to(cluster.devices[3]) + 1)
    x = Tensor(np.ones((64, 64), np.float32))
    step(x).numpy()  # captured before the profile began
    before = cluster.stats()
    with tgd.profile(tmp_path / "t.json"):
        for _ in range(5):
            assert step(x).numpy()[0, 0] == 65
        assert (Tensor([1.5] * 37) * 3).numpy()[0] == 4.5
    trace = Trace(tmp_path / "t.json")
    kernels = [event for event in trace.slices if event["cat"] == "kernel"]
    assert len(kernels) == cluster.stats()["kernels"] - before["kernels"] == 11
    assert [event["ph"] for event in trace.events[: len(trace.of("M"))]] == ["M"] * len(trace.of("M"))
    assert list(trace.pids) == ["client", *map(str, cluster.devices)]
    threads = {(e["pid"], e["tid"]): e["args"]["name"] for e in trace.of("M") if e["name"] == "thread_name"}
    assert {(tid, name) for (pid, tid), name in threads.items() if pid} == {(0, "COMPUTE"), (1, "COPY")}
    assert {"SCHEDULE", "COMPILE", "WAIT"} <= {threads[e["pid"], e["tid"]] for e in trace.slices if not e["pid"]}
    products = [event for event in kernels if event["args"]["line"] == f"matmul (test_profile.py:{line})"]
    assert [(event["pid"], event["tid"]) for event in products] == [(1, 0)] * 5
    for event in products:
        # Both factors are one buffer, which counts once, as the result does.
        assert (event["args"]["operations"], event["args"]["bytes"]) == (2 * 64**3, 2 * 4 * 64**2)
        speed = event["args"]["operations"] / event["dur"] / 1000  # a trace's times are in eighths of a microsecond
        assert event["args"]["gflops"] == pytest.approx(speed, rel=0.25 / event["dur"], abs=0.001)
        assert trace.own["sources"][event["name"]].count(" void ") == 1
    transfers = list(trace.transfers())
    assert [(send["pid"], receive["pid"], receive["args"]["bytes"]) for send, receive in transfers] == [
        (1, 3, 16384)
    ] * 5
    assert [(event["pid"], event["tid"], event["cat"]) for event in trace.named("copy from")] == [(4, 1, "copy")] * 5
    assert {event["pid"] for event in trace.of("C")} == set(range(1, 7))
    for device in trace.summary["devices"]:
        assert sum(value for key, value in device.items() if key != "name") == pytest.approx(trace.summary["seconds"])
    printed = capsys.readouterr()
    assert not printed.out and all(word in printed.err for word in ("GFLOP/s", products[0]["name"], "The bottleneck"))


def test_a_kernel_is_ranked_over_all_of_its_lines_in_the_summary():
    timeline, source = Timeline(0, 30_000_000, {"ipc:///tmp/a/host0#0": None}), "void f() {}"
    calls = [("once", "a.py:1", 10), *(("often", f"b.py:{span}", span) for span in (2, 3, 6, 4, 5))]
    for (name, line, span), end in zip(calls, itertools.accumulate(span for *_, span in calls)):
        start, end = (end - span) * 10**6, end * 10**6
        event = Event(Kind.STEP, "", "ipc:///tmp/a/host0#0", name, start, start, end, 0, 10**7, line, source)
        timeline.collected.events.append(event)
    assert tabulate(summarize(timeline)).splitlines()[2:] == [
        "kernel  calls      time  share  GFLOP/s  GB/s  line",
        "often       5  20.00 ms    67%      2.5   0.0  5 lines, the costliest 3:",
        "            1   6.00 ms    20%      1.7   0.0    b.py:6",
        "            1   5.00 ms    17%      2.0   0.0    b.py:5",
        "            1   4.00 ms    13%      2.5   0.0    b.py:4",
        "once        1  10.00 ms    33%      1.0   0.0  a.py:1",
        "",
        "device   compute  transfer  driver  waits for peer  for client",
        "host0#0     100%        0%      0%              0%          0%",
        "",
        "The bottleneck is compute (100% of the time), 67% of it in often, from 5 lines, most of all b.py:6.",
    ]


def test_hand_written_kernels_of_one_name_are_told_apart_and_shown_whole(cluster, tmp_path):
    device = cluster.devices[0]
    sources = [f"#define N {n}\n\n__kernel void fill(__global int *x) {{\n  x[0] = N;\n}}" for n in (1, 2)]
    items = [ExecItem.kernel(device.compile(text), "fill", [device.alloc(4)], global_size=(1,)) for text in sources]
    with tgd.profile(tmp_path / "t.json", summary=False):
        cluster.run([*items, items[1]])
    trace = Trace(tmp_path / "t.json")
    assert trace.own["sources"] == dict(zip(("fill", "fill (2)"), sources))
    assert {kernel["name"]: kernel["calls"] for kernel in trace.summary["kernels"]} == {"fill": 1, "fill (2)": 2}


def test_a_kernels_source_builds_alone_and_has_no_other_kernels_helpers(cluster, tmp_path):
    device = cluster.devices[0]
    x, y = (Tensor(np.ones(size, np.float32), device).realize() for size in (67, 71))
    with tgd.profile(tmp_path / "t.json", summary=False):
        Tensor.realize(x.tanh().maximum(0.5).cast(tgd.dtypes.float16), y * y)
    helped, plain = sorted(Trace(tmp_path / "t.json").own["sources"].values(), key=len, reverse=True)
    for source in (helped, plain):
        device.compile(source, device.info.target.format)
    cluster.synchronize()
    assert "tanh" in helped and "tanh" not in plain and "half" not in plain


def test_transfers_go_by_hosts_and_last_from_sender_to_receiver(cluster, hosts, tmp_path, capsys):
    sizes = 8 << 20, 64, 16 << 20
    graph = cluster.capture([ExecItem.copy(hosts[1].alloc(size), hosts[0].alloc(size)) for size in sizes])
    with tgd.profile(tmp_path / "t.json"):
        graph.replay()
    trace, printed = Trace(tmp_path / "t.json"), capsys.readouterr().err
    first, second = (str(device).rpartition("/")[2] for device in hosts[:2])
    pairs, [route] = list(trace.transfers()), trace.summary["routes"]
    assert all(a["name"].endswith(second) and b["name"].endswith(first) for a, b in pairs)
    assert not any("ipc:" in text for text in (printed, *(event["name"] for event in trace.slices)))
    span = sum(b["ts"] + b["args"].get("full_duration_us", b["dur"]) - a["ts"] for a, b in pairs)
    assert (route["source"], route["target"]) == (str(hosts[0]), str(hosts[1]))
    assert (route["transfers"], route["bytes"]) == (3, sum(sizes))
    assert route["seconds"] * 1e6 == pytest.approx(span, abs=1)
    assert "sender to receiver" in printed and "24.0 MiB" in printed


def test_sockets_of_one_name_keep_enough_of_their_paths_to_differ():
    hosts = ["ipc:///a/x/host1", "ipc:///a/y/host1", "ipc:///my files/host10", "ipc:///b/gpu1", "gpu1"]
    assert shortened(", ".join(hosts), short_names(hosts)) == "x/host1, y/host1, host10, b/gpu1, gpu1"


def test_each_call_is_marked_over_its_work_on_the_devices(cluster, hosts, tmp_path):
    @tgd.jit
    def step(x):
        return (x @ x).to(hosts[1]) + 1

    x, graph = Tensor(np.ones((64, 64), np.float32)).realize(), cluster.capture([busy(hosts[2], 1)])
    with tgd.profile(tmp_path / "t.json", summary=False):
        line = sys._getframe().f_lineno + 1
        results = [step(x) for _ in range(3)]
        cluster.synchronize(), graph.replay(), (results[0] + 1).realize()
    trace = Trace(tmp_path / "t.json")
    marks = [event for event in trace.slices if event["cat"] == "mark"]
    assert [mark["name"] for mark in marks] == ["step 1", "step 2", "step 3", "replay 1"]
    assert marks[0]["args"]["line"] == f"call (test_profile.py:{line})"
    products, sums = ([e for e in trace.slices if e["cat"] == "kernel" and e["pid"] == pid] for pid in (1, 3))
    for mark, first, last in zip(marks[:3], products, sums):
        assert mark["ts"] - mark["args"].get("overlap_us", 0) == first["ts"]
        assert mark["ts"] + mark["dur"] == last["ts"] + last["dur"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(marks))


def test_hosts_whose_clocks_are_seconds_apart_share_one_timeline(tmp_path):
    def skewed(seconds):
        return ["unshare", "--map-root-user", "--time", f"--monotonic={seconds}", "--fork", "--kill-child"]

    if sys.platform != "linux" or subprocess.run([*skewed(1), "true"], capture_output=True).returncode:
        pytest.skip("needs time namespaces")
    with (
        secure(tmp_path / "a", prefix=skewed(7)) as a,
        secure(tmp_path / "b", prefix=skewed(-3)) as b,
        tgd.connect(a.invited, b.invited) as cluster,
    ):
        start = time.monotonic()
        with tgd.profile(tmp_path / "t.json", summary=False):
            for size in (16, 1 << 20) * 10:
                parts = [Tensor(np.ones(size, np.int32), device) for device in cluster.devices]
                assert tgd.all_reduce(parts)[0].numpy()[-1] == 2
        seconds = time.monotonic() - start
    trace = Trace(tmp_path / "t.json")
    for clock, skew in zip(trace.own["clocks"][-2:], (7e6, -3e6), strict=True):
        assert abs(clock["offset_us"] - skew) <= clock["uncertainty_us"] < 1e6
    transfers = list(trace.transfers())
    assert len(transfers) == len(trace.named("send")) == len(trace.named("receive")) == 40
    assert all(send["ts"] <= receive["ts"] + receive["dur"] for send, receive in transfers)
    assert all(0 <= event["ts"] <= event["ts"] + event["dur"] <= seconds * 1e6 for event in trace.slices)
    trace.assert_nested()
    assert a.token.reveal()[-30:] not in (tmp_path / "t.json").read_text()


@pytest.mark.parametrize(("early", "left"), [(30, 0), (500, 400)])
def test_a_clock_is_mended_only_within_its_uncertainty(early, left):
    timeline = Timeline()
    timeline.collected.offsets = {"a": ClockOffset(0, 0, 50), "b": ClockOffset(0, 0, 50)}
    for kind, host, start in ((Kind.SEND, "a", 1000), (Kind.RECEIVE, "b", 1000 - early)):
        timeline.collected.events.append(Event(kind, host, host, "", start, start, start + 5, 1, transfer=(1,)))
    timeline.align()
    [(send, receive)] = timeline.transfers()
    assert send.start - receive.start == left


def test_the_transfers_of_clusters_that_follow_one_another_are_told_apart(cluster):
    connection, replays = cluster.devices[0]._connection, Replays(1)
    replays.add(1, 1, {connection.number: [StepInfo(0, "send", "", Estimates(0, 8), None)]}, {})
    row = Row(*[0] * len(Row._fields))._replace(kind=Kind.SEND, graph=1, replay=1)
    keys = {next(EventRecorder(cluster._pool)._events(connection, iter([row]), replays)).transfer for _ in range(20)}
    assert len(keys) == 20


def test_a_full_buffer_counts_what_it_drops(cluster, tmp_path):
    graph = cluster.capture([busy(cluster.devices[0], 1)] * 10)
    graph.replay(), cluster.synchronize()
    with tgd.profile(tmp_path / "t.json", summary=False, limit=45):
        for _ in range(10):
            graph.replay()
    trace = Trace(tmp_path / "t.json")
    assert (len(trace.named("busy")), trace.own["dropped"][cluster.devices[0].host]) == (40, 60)
    assert "60 events were dropped" in trace.summary["bottleneck"]


def test_the_summary_names_the_bottleneck(cluster, hosts, tmp_path):
    def verdict(work):
        work(), cluster.synchronize()
        with tgd.profile(tmp_path / "t.json", summary=False):
            work()
        return Trace(tmp_path / "t.json").summary

    first, second = busy(hosts[0], 400_000_000), busy(hosts[1], 400_000_000)
    turns = verdict(cluster.capture([first, ExecItem.copy(second.args[0], first.args[0]), second]).replay)
    assert all(words in turns["bottleneck"] for words in ("is compute", "in busy", "take turns", "1.0 of 2"))
    a, _, b, *_ = turns["devices"]
    assert b["peer"] == pytest.approx(a["compute"], 0.5) and a["peer"] < b["peer"] / 2
    near, far = hosts[0].alloc(64 << 20), hosts[1].alloc(64 << 20)
    assert "moving data" in verdict(cluster.capture([ExecItem.copy(far, near)] * 4).replay)["bottleneck"]
    assert "is the client" in verdict(lambda: time.sleep(0.2))["bottleneck"]


def test_an_error_still_leaves_a_trace_of_a_cluster_that_came_and_went(tmp_path):
    with pytest.raises(KeyError), tgd.profile(tmp_path / "t.json", summary=False), tgd.local() as inner:
        [device] = inner.devices
        inner.run([busy(device, 1)]), inner.synchronize()
        inner.run([spinning(device)[1]])
        raise KeyError
    trace = Trace(tmp_path / "t.json")
    assert [event["pid"] for event in trace.named("busy")] == [trace.pids[str(device)]]
    assert trace.named("build")


def test_a_path_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent" / "t.json", tmp_path / "file" / "t.json"):
        with pytest.raises(ValueError, match="cannot write a profile"), tgd.profile(path):
            pytest.fail("the block ran")


@pytest.mark.parametrize("level", [1, 2])
def test_debug_prints_a_line_for_each_kernel(level):
    script = "from tgd import Tensor\nfor _ in range(3): (Tensor([1.5]) * 3).item()"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TGD_DEBUG": str(level)}, capture_output=True
    )
    lines = [line for line in done.stderr.decode().splitlines() if "GFLOP/s" in line]
    assert [line.endswith("mul (<string>:2)") for line in lines] == [True] * 3
    assert done.stderr.count(b" void ") == level - 1
