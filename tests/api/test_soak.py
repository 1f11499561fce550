"""Thousands of mixed requests with hang-ups, while hosts are killed, frozen and started again."""

import contextlib
import json
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from support.api import running_api
from support.daemons import eventually, family, serving
from support.models import greedy

from tgd.client.cluster.connecting import LEASE
from tgd.client.cluster.hosts import Host
from tgd.client.cluster.status import fetch_status

CALM_REQUESTS, REQUESTS, CLIENTS, END = 500, 3000, 10, 1
ENUM = {"type": "json_schema", "json_schema": {"name": "side", "schema": {"enum": ["left", "right"]}}}


def ask(api, pick, cases):
    prompt, text = pick.choice(cases)
    match kind := pick.choice(["whole", "whole", "streamed", "streamed", "hung up", "sampled", "schema"]):
        case "whole":
            assert api.text(prompt, max_tokens=40).choices[0].text == text
        case "streamed":
            assert "".join(chunk.choices[0].text for chunk in api.text(prompt, max_tokens=40, stream=True)) == text
        case "hung up":
            with api.text(prompt, max_tokens=500, stream=True) as stream:
                list(zip(range(pick.randrange(4)), stream))
        case "sampled":
            settings = {"temperature": 1, "top_p": pick.random(), "presence_penalty": pick.random(), "logprobs": 2}
            assert len(api.text(prompt, n=2, **settings).choices) == 2
        case "schema":
            assert json.loads(api.chat(response_format=ENUM).choices[0].message.content) in ("left", "right")
    return kind


def client(api, seed, cases, count):
    pick, seen = random.Random(seed), Counter()
    while seen.total() - seen["unavailable"] < count // CLIENTS:
        try:
            seen[ask(api, pick, cases)] += 1
        except openai.APIError as error:
            assert error.code == "model_unavailable"
            seen["unavailable"] += 1
            time.sleep(0.5)
    return seen


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_every_greedy_answer_is_right_and_nothing_leaks(tiny):
    pick, cases, (folder, model, tokenizer) = random.Random(0), [], tiny
    for start in [[pick.randrange(2, 258) for _ in range(300)] for _ in range(5)] * 8:
        made = greedy(model, prompt := start[: pick.randint(1, 300)], 40)
        cases.append((prompt, tokenizer.decode(made[: [*made, END].index(END)], skip_special_tokens=True)))
    cases = [(prompt, text) for prompt, text in cases if not tokenizer.decode(prompt).endswith("\ufffd")]
    with contextlib.ExitStack() as stack:
        daemons = {address: process for process, address in (stack.enter_context(serving()) for _ in range(3))}
        flags = "--hosts", ",".join(daemons), "--timeout", 3, "--slots", 6, "--cache-tokens", 1024
        flags += "--split", "pipeline"  # which is the same each time
        api = stack.enter_context(running_api(folder, *flags))

        def statuses():
            return fetch_status(list(map(Host.parse, daemons)), 10)

        def holdings():
            eventually(lambda: api.http.get("/health").json() == {"status": "ok"}, 60)
            [ask(api, random.Random(seed), cases) for seed in range(30)]
            eventually(lambda: not api.metric("tgd_api_cache_pages_held") + api.metric("tgd_api_requests_waiting"))
            eventually(lambda: all(len(status.clients) <= 1 for status in statuses()), 2 * LEASE)
            time.sleep(1)  # for the last buffers to be given back
            process = psutil.Process(api.process.pid)
            used = sum(status.devices[0].memory_used for status in statuses())
            return {"device bytes": used, "bytes": process.memory_info().rss, "descriptors": process.num_fds()}

        before, blows = holdings(), Counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda seed: client(api, -seed, cases, CALM_REQUESTS), range(CLIENTS)))
            assert holdings()["device bytes"] == before["device bytes"]
            clients = [pool.submit(client, api, seed, cases, REQUESTS) for seed in range(CLIENTS)]
            while not all(each.done() for each in clients):
                time.sleep(pick.uniform(2, 8))
                address, blow = pick.choice(list(daemons)), pick.choice(["kill", "freeze", "stall"])
                processes = [psutil.Process(daemons[address].pid), *family(daemons[address].pid)]
                send(processes, signal.SIGKILL if blow == "kill" else signal.SIGSTOP)
                time.sleep(5 if blow == "freeze" else 0.5)
                send(processes, signal.SIGCONT)
                if blow == "kill":
                    daemons[address] = stack.enter_context(
                        serving("--listen", address, "--insecure", "--cpu-devices", "1")
                    )[0]
                blows[blow] += 1
        everything = [process for each in daemons.values() for process in (psutil.Process(each.pid), *family(each.pid))]
        send(everything, signal.SIGSTOP)  # so that the model is then spread as it was at first
        eventually(lambda: api.http.get("/health").status_code == 503, 60)
        send(everything, signal.SIGCONT)
        seen, after = sum((each.result() for each in clients), Counter()), holdings()
        print(f"{dict(blows)}, {dict(seen)}, {api.metric('tgd_api_recoveries_total')} recoveries, {before} -> {after}")
        assert api.metric("tgd_api_recoveries_total") and api.metric("tgd_api_preemptions_total")
        assert after["device bytes"] == before["device bytes"]
        assert after["bytes"] < before["bytes"] + (64 << 20)
        assert after["descriptors"] <= before["descriptors"] + CLIENTS
