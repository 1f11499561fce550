import json
import os
import signal
import subprocess
import sys
import urllib.request

from support.daemons import TGD, assert_refused, run_tgd

PROGRAM = """
from tgd import Tensor
print((Tensor([1.0, 2.0]) * 3).tolist())
raise SystemExit(3)
"""


def test_a_whole_program_is_recorded_and_the_command_serves_it(tmp_path):
    environment = os.environ | {"TGD_VIZ": str(path := tmp_path / "r.json")}
    program = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert (program.returncode, program.stdout, program.stderr) == (3, "[3.0, 6.0]\n", "")
    recording = json.loads(path.read_text())
    schedule, kernel = recording["calls"]
    assert [item["name"] for item in schedule["items"]] == [kernel["kernel"]]
    assert f"void {kernel['kernel']}(" in kernel["source"]
    # With the variable still set, as it is after `export`.
    command = [*TGD, "viz", path, "--no-browser"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = viewer.stdout.readline().removeprefix("serving on ").strip()
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}file") as response:
                assert json.load(response) == recording
        finally:
            viewer.send_signal(signal.SIGINT)
    assert json.loads(path.read_text()) == recording


def test_mistakes_get_a_line(tmp_path):
    (tmp_path / "cut.json").write_text('{"traceEvents": [{"ph"')
    assert_refused(run_tgd("viz", tmp_path / "cut.json"), "cut.json is cut short")
    assert_refused(run_tgd("viz", tmp_path / "none.json"), "cannot read", "none.json")
    assert_refused(run_tgd("--version", TGD_VIZ=str(tmp_path / "none/r.json")), "TGD_VIZ", "no folder")
