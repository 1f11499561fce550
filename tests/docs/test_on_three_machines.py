"""Types the commands of the README and the tutorial as they stand, on the machines that they name.

Each machine is a network namespace with a host name and a home of its own. `make test-docs` runs these tests.
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support.manual import DOWNLOADS, NEEDS_HOSTS, PAGES, examples

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ADDRESSES = {"laptop": "10.99.0.1", "gpu1": "10.99.0.2", "gpu2": "10.99.0.3"}
SERVERS = {"tgd serve": "listening on ", "tgd viz": "serving on "}  # and what each prints once it is ready


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


def namespace(machine):
    return f"tgd-{os.getpid()}-{machine}"


class Reader:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._invitations, self._files = {}, {}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in ADDRESSES.items()))

    def follow(self, page, marks):
        for example in (example for example in examples(page) if example.mark in marks):
            if example.file:
                self.save(example.file, example)
            elif example.language == "sh" and example.code.startswith("# on "):
                where, *lines = example.code.splitlines()
                for machine in re.findall("|".join(ADDRESSES), where):
                    for line in lines:
                        self.type(machine, shlex.split(line, comments=True))
        assert self._invitations.keys() == {"gpu1", "gpu2"}

    def save(self, name, example):
        (self._folder / name).write_text(example.code)
        self._files[name] = example

    def type(self, machine, words):
        command, how = self._on(machine, [word for word in words if word != "&"])
        if ready := SERVERS.get(name := " ".join(words[:2])):
            server = self._stack.enter_context(subprocess.Popen(command, **how))
            self._stack.callback(server.kill)
            assert server.stdout.readline().startswith(ready)
            return
        pasted = self._invitations[words[2]] if name == "tgd add" else ""
        output = subprocess.run(command, input=pasted, check=True, **how).stdout
        print(f"{machine}$ {shlex.join(words)}\n{output}")
        if name == "tgd invite":
            self._invitations[machine] = output
        elif words[0] == "python":
            self._files[words[1]].assert_printed(output)

    def _on(self, machine, words):
        script = f'hostname {machine} && mount --bind hosts /etc/hosts && exec "$@"'
        prefix = ["ip", "netns", "exec", namespace(machine), "unshare", "--uts", "--mount", "sh", "-c", script, "sh"]
        environment = os.environ | {
            "TGD_HOME": str(self._folder / machine),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "BROWSER": "true",
        }
        return [*prefix, *words], {"cwd": self._folder, "env": environment, "stdout": subprocess.PIPE, "text": True}


@pytest.fixture
def reader(tmp_path):
    switch = namespace("switch")
    with contextlib.ExitStack() as stack:
        try:
            for name in map(namespace, ["switch", *ADDRESSES]):
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need iproute2 and root: {getattr(error, 'stderr', error)}")
        ip(f"-n {switch} link add name lan up type bridge")
        for machine, address in ADDRESSES.items():
            ip(f"-n {switch} link add name {machine} up master lan type veth peer name eth0 netns {namespace(machine)}")
            for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {namespace(machine)} {command}")
        yield Reader(tmp_path, stack)


def test_the_tutorial_sets_up_hosts_that_the_other_pages_can_use(reader):
    reader.follow("docs/tutorial.md", [""])
    for example in (example for page in PAGES for example in examples(page) if example.mark == NEEDS_HOSTS):
        reader.save("example.py", example)
        reader.type("laptop", ["python", "example.py"])


def test_the_readme_sets_up_two_hosts(reader):
    reader.follow("README.md", [""])
    reader.type("laptop", ["tgd", "status", "--hosts", "gpu1,gpu2"])


@pytest.mark.parametrize(
    ("page", "model"),
    [("README.md", "openai-community/gpt2"), ("docs/tutorial.md", "HuggingFaceTB/SmolLM2-135M-Instruct")],
)
def test_a_downloaded_model_runs_on_both_hosts(reader, page, model):
    # The namespaces have no way out, so the model is fetched first.
    snapshot_download(model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    reader.follow(page, ["", DOWNLOADS])
