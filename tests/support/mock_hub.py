"""A small Hugging Face hub on loopback, which can drop connections, stall, ignore ranges and damage files."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub


class MockHub:
    def __init__(self):
        self.commits = {}  # (repo, commit) -> {name: bytes}
        self.heads = {}  # repo -> its newest commit
        self.requests = []  # (method, path)
        self.sent = []  # (name, offset, bytes sent)
        self.drop_after = None  # bytes of each response
        self.ignore_ranges = False
        self.damage = False
        self.stall = False
        self.closing = threading.Event()

    def publish(self, repo, commit, files):
        self.commits[repo, commit] = files
        self.heads[repo] = commit

    def fetched(self):
        return {name for name, _, _ in self.sent}

    def listing(self, repo):
        commit = self.heads[repo]
        siblings = []
        for name, data in self.commits[repo, commit].items():
            entry = {"rfilename": name, "size": len(data), "blobId": hashlib.sha1(data).hexdigest()}
            if name.endswith(".safetensors"):
                entry["lfs"] = {"size": len(data), "sha256": etag(name, data), "pointerSize": 130}
            siblings.append(entry)
        return json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()


def etag(name, data):
    return (hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1)(data).hexdigest()


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.command, self.path))
        if hub.stall:
            hub.closing.wait(30)
            return
        path = self.path.partition("?")[0].lstrip("/")
        if path.startswith("api/models/"):
            repo = path.removeprefix("api/models/")
            if repo in hub.heads:
                self.reply(200, {}, hub.listing(repo))
            else:
                self.reply(404, {"X-Error-Code": "RepoNotFound"}, b"")
            return
        repo, _, rest = path.removeprefix("cdn/").partition("/resolve/")
        commit, _, name = rest.partition("/")
        data = hub.commits.get((repo, commit), {}).get(name)
        if data is None:
            self.reply(404, {"X-Error-Code": "EntryNotFound"}, b"")
        elif self.command == "GET" and not path.startswith("cdn/"):
            self.reply(302, {"Location": f"/cdn/{path}"}, b"")
        else:
            self.send_file(hub, commit, name, data)

    do_HEAD = do_GET

    def send_file(self, hub, commit, name, data):
        headers = {"ETag": f'"{etag(name, data)}"', "X-Repo-Commit": commit}
        offset = 0
        if "Range" in self.headers and not hub.ignore_ranges:
            offset = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0])
            headers["Content-Range"] = f"bytes {offset}-{len(data) - 1}/{len(data)}"
        body = data[offset:]
        if hub.damage:
            body = body[::-1]
        if self.command == "GET":
            hub.sent.append((name, offset, len(body[: hub.drop_after])))
        self.reply(206 if offset else 200, headers, body, hub.drop_after)

    def reply(self, status, headers, body, most=None):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:most])

    def log_message(self, *args):
        pass


@contextmanager
def serving_hub(cache, monkeypatch):
    """Point huggingface_hub at a new mock and an empty cache."""
    hub = MockHub()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield hub
        finally:
            hub.closing.set()
            server.shutdown()
