"""A small stand-in for the Hugging Face Hub, on the loopback."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

COMMIT = "0" * 39 + "1"


def file_at(path):
    repository, _, name = path.removeprefix("/").replace(f"/{COMMIT}/", "/main/").partition("/resolve/main/")
    return repository, name


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        if not self.server.is_awake.is_set():
            self.server.is_awake.wait()
            return
        repository, name = file_at(path)
        data = self.server.repositories.get(repository, {}).get(name)
        for repository, files in self.server.repositories.items():
            if path == f"/api/models/{repository}/tree/main":
                listed = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
                data = json.dumps(listed).encode()
        self.send_response(404 if data is None else 200)
        headers = {"ETag": f'"{hashlib.sha1(data or b"").hexdigest()}"', "Content-Length": len(data or b"")}
        for key, value in (headers | {"X-Repo-Commit": COMMIT}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data if data and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def stand_in_hub(repositories):
    """Each repository is the contents of its files, by name."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.requests, server.is_awake = repositories, [], threading.Event()
        server.is_awake.set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def settings_for(hub, cache, timeout=60):
    """The environment of a process that is to know no other hub."""
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_ETAG_TIMEOUT": str(timeout)}
    settings |= {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    return settings | {"HF_HUB_DISABLE_TELEMETRY": "1"}


def downloaded(hub):
    return {file_at(path)[1] for verb, path in hub.requests if verb == "GET"} - {""}
