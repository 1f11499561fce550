"""The soak: 8 clients on 3 daemons, under random kills, freezes and cuts. `python -m soak [MINUTES] [SEED]`, on Linux.

It fails on a wrong result, a hang, or anything that is not given back at the end.
"""

import contextlib
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from soak import large, worker
from support.daemons import eventually, family, secure
from support.proxy import Proxy

import tgd

CLIENTS, HOSTS = 8, 3
HANG_SECONDS = 90
heard, problems = Counter(), []


class Host:
    """A daemon that keeps its port and its keys over restarts, with one proxy for clients and one for hosts."""

    def __init__(self, home, is_relayed):
        self.home, self.listen, self.stack = home, "127.0.0.1:0", contextlib.ExitStack()
        self.start()
        self.listen = str(self.daemon.address)
        self.proxies = [Proxy(self.daemon.address, at, 0 if is_relayed else 32) for at in ("127.0.0.2", "127.0.0.3")]
        self.daemon.token = self.daemon.invitations.invite("worker")
        self.address = self.daemon.by(self.proxies[0].address)

    def start(self):
        self.stack.close()
        self.daemon = self.stack.enter_context(secure(self.home, "--advertise", "127.0.0.3", listen=self.listen))

    def processes(self):
        return [psutil.Process(self.daemon.process.pid), *family(self.daemon.process.pid)]

    def holdings(self):
        status, processes = self.daemon.status(), self.processes()
        return {
            "sessions": len(status.clients),
            "device bytes": status.devices[0].memory_used,
            "processes": len(processes),
            "descriptors": sum(process.num_fds() for process in processes),
            "MiB": sum(process.memory_info().rss for process in processes) >> 20,
        }


class Client:
    def __init__(self, seed, hosts):
        command = [sys.executable, worker.__file__, str(seed), *(host.address for host in hosts)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.last_heard, self.descriptors = time.monotonic(), []
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for word, *rest in map(str.split, self.process.stdout):
            self.last_heard = time.monotonic()
            if rest:
                self.descriptors.append(int(rest[0]))
            else:
                heard[word] += 1
        if self.process.wait() not in (0, -signal.SIGKILL):
            problems.append(f"a client ended with status {self.process.returncode}")


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def freeze(processes, seconds):
    send(processes, signal.SIGSTOP)
    time.sleep(seconds)
    send(processes, signal.SIGCONT)


def strike(pick, hosts, clients):
    """The first host and the first client are never killed, so that what they leak adds up."""
    seconds = pick.choice([0.3, 1, 2, 4, worker.LEASE + 2])
    host, number = pick.choice(hosts), pick.randrange(1, CLIENTS)
    blows = ["cut", "cut", "cut", "kill client", "freeze client", "kill engine", "freeze host", "kill host"]
    match blow := pick.choice(blows):
        case "cut":
            with pick.choice(host.proxies).cut(pick.choice(["reset", "black hole"])):
                time.sleep(seconds)
        case "kill client":
            clients[number].process.kill()
            clients[number] = Client(pick.random(), hosts)
        case "freeze client":
            freeze([pick.choice(clients).process], seconds)
        case "kill engine":
            engines = psutil.Process(host.daemon.process.pid).children()
            send(pick.sample(engines, min(1, len(engines))), signal.SIGKILL)
        case "freeze host":
            freeze(host.processes(), seconds)
        case "kill host":
            pick.choice(hosts[1:]).start()
    return blow


def settle(host):
    """Until it has no client, and has its spare engine ready."""
    with tgd.connect(host.address):
        tgd.Tensor(bytes(64 << 20)).numpy()  # pyzmq starts a thread for good at its first large frame
    eventually(lambda: not host.daemon.status().clients and len(host.processes()) == 2, 3 * worker.LEASE)
    time.sleep(5)
    return host.holdings()


def soak(folder, minutes, pick):
    with contextlib.ExitStack() as stack:
        hosts = [Host(folder / f"host{number}", is_relayed=number == 0) for number in range(HOSTS)]
        for host in hosts:
            stack.callback(host.stack.close)
        before = [settle(host) for host in hosts]
        clients = [Client(pick.random(), hosts) for _ in range(CLIENTS)]
        stack.callback(lambda: [client.process.kill() for client in clients])
        blows, end = Counter(), time.monotonic() + 60 * minutes
        while time.monotonic() < end and not problems:
            time.sleep(pick.uniform(1, 6))
            blows[strike(pick, hosts, clients)] += 1
            problems.extend("a client hangs" for c in clients if time.monotonic() - c.last_heard > HANG_SECONDS)
        for client in clients:
            client.process.stdin.close()
        for client in clients:
            client.process.wait(2 * HANG_SECONDS)
        print(f"blows: {dict(blows)}\nclients saw: {dict(heard)}")
        problems.extend(["wrong results"] * bool(heard["WRONG"]) + ["no work was done"] * (not heard["right"]))
        counts = clients[0].descriptors
        print(
            f"the first client had {min(counts[:5])} descriptors after its first sessions, {min(counts[-5:])} at last"
        )
        problems.extend(["a client leaks descriptors"] * (min(counts[-5:]) > min(counts[:5])))
        for number, (host, was) in enumerate(zip(hosts, before)):
            now = settle(host)
            print(f"host {number}: " + ", ".join(f"{what} {was[what]} -> {now[what]}" for what in was))
            # The allocator keeps some of what the relay has buffered.
            problems.extend(
                f"host {number} leaks {what}" for what in was if now[what] > was[what] + 32 * (what == "MiB")
            )


with tempfile.TemporaryDirectory() as temporary:
    problems.extend(large.check(Path(temporary)))
    soak(Path(temporary), float((sys.argv[1:] or [15])[0]), random.Random((sys.argv[2:] or ["0"])[0]))
sys.exit("; ".join(problems) or 0)
