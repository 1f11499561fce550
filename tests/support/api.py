"""`tgd api` as a process, with OpenAI's own client."""

import contextlib
import os
import subprocess

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families
from support.daemons import TGD


class Api:
    def __init__(self, process, url, key):
        self.process, self.url, self.root = process, url, url.removesuffix("/v1")
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=120)
        self.http = httpx2.Client(base_url=self.root, timeout=120, headers={"Authorization": f"Bearer {key or 'none'}"})

    def chat(self, content="Hi", **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(messages=messages, **{"model": "tiny", "temperature": 0} | fields)

    def text(self, prompt, **fields):
        return self.client.completions.create(prompt=prompt, **{"model": "tiny", "temperature": 0} | fields)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


@contextlib.contextmanager
def running_api(model, *flags, key=None, log=None):
    command = [*TGD, "api", str(model), "--name", "tiny", "--listen", "127.0.0.1:0", *map(str, flags)]
    environment = os.environ | ({"TGD_API_KEY": key} if key else {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on http://127.0.0.1:")
            api = Api(process, line.split()[-1], key)
            with api.client, api.http:
                yield api
        finally:
            process.kill()
