"""Servers for the tests of ``h3q serve``, all on loopback: in this process, as a command, and mocks of media hosts."""

import base64
import io
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx2
import psutil
import torch
from PIL import Image

import h3q
from h3q.console import ConsoleReporter
from h3q.pipeline.latents import latents_path
from h3q.serve.runner import Runner
from h3q.serve.server import open_server
from h3q.serve.settings import ServerSettings
from support.media_files import write_media

SMALL = {"size": "64x32", "num_frames": 5, "num_inference_steps": 3}


def wait_for(condition, seconds=60):
    """Return a condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def png(color="red", size=(64, 32)):
    file = io.BytesIO()
    Image.new("RGB", size, color).save(file, "PNG")
    return file.getvalue()


def data_uri(content):
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


class FakePipeline:
    """Has the events of a pipeline, with four blocks to a step. Words in the prompt choose how a clip goes.

    "hold" waits in the second step until ``release`` is set, and "fail", "oom" and "bug" raise there.
    """

    device = torch.device("cpu")
    BLOCKS = 4

    def __init__(self, block_seconds=0.0, own_steps=20):
        self.block_seconds = block_seconds
        self.own_steps = own_steps
        self.release = threading.Event()
        self.checked = []  # each check's options, with every file's bytes for its path
        self.started = []  # each clip's prompt, seed and first step
        self.blocks = 0

    def check(self, prompt, output, **options):
        self.checked.append({name: _with_contents(value) for name, value in options.items()})
        steps = options.get("steps", self.own_steps)
        size = {"width": options.get("width", 64), "height": options.get("height", 32)}
        request = SimpleNamespace(prompt=prompt, seed=options.get("seed", 42), steps=steps, tokens=1000, **size)
        request.sigmas = None if "steps" in options else tuple(range(steps, -1, -1))
        return SimpleNamespace(request=request, steps=steps, frames=options.get("video_frames", 124), first_pass=None)

    def stream(self, prompt, output, *, cancel, seed, preview, steps=None, **options):
        steps = steps or self.own_steps
        saved = latents_path(output)
        done = int(saved.read_text()) if saved.exists() else 0
        output.parent.mkdir(exist_ok=True)
        self.started.append((prompt, seed, done + 1))
        yield h3q.Planned(None)
        yield h3q.StageStarted("denoising")
        yield h3q.Progress("denoising", done, steps)
        for step in range(done + 1, steps + 1):
            for block in range(1, self.BLOCKS + 1):
                if (step, block) == (2, 3):
                    self._act_on(prompt, output, cancel)
                if cancel.is_set():
                    yield h3q.Cancelled()
                    return
                time.sleep(self.block_seconds)
                self.blocks += 1
                yield h3q.Progress("denoising", step - 1 + block / self.BLOCKS, steps)
            saved.write_text(str(step))
            Image.new("RGB", (4, 2), (step % 256, 120, 200)).save(preview.with_suffix(".new"), "WEBP")
            preview.with_suffix(".new").replace(preview)
            yield h3q.StepDone(step, steps, output)
        yield h3q.StageDone("denoising", (steps - done) * self.BLOCKS * self.block_seconds, None, None)
        write_media(output, seconds=0.5, layout=None)
        yield h3q.Finished(None)

    def _act_on(self, prompt, output, cancel):
        if "hold" in prompt:
            wait_for(lambda: self.release.is_set() or cancel.is_set())
        if "fail" in prompt:
            raise h3q.H3QError(f"{output} was not written. Check the disk.")
        if "oom" in prompt:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if "bug" in prompt:
            raise KeyError(f"a secret in {output}")


def _with_contents(value):
    if isinstance(value, os.PathLike):
        return value.read_bytes()
    return [_with_contents(item) for item in value] if isinstance(value, list) else value


class Client(httpx2.Client):
    """A client of one server."""

    def __init__(self, url, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, headers=headers, trust_env=False, timeout=60, verify=False)
        self.url = url

    def ask(self, prompt="A fox.", **fields):
        """Send a small request as JSON, and return the response."""
        return self.post("/v1/videos", json={"prompt": prompt, **SMALL, **fields})

    def create(self, prompt="A fox.", **fields):
        response = self.ask(prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, prompt="A fox.", status=400, **fields):
        response = self.ask(prompt, **fields)
        assert response.status_code == status, response.text
        return response.json()["detail"]

    def job(self, job):
        return self.get(f"/v1/videos/{job['id']}").json()

    def jobs(self, **query):
        return self.get("/v1/videos", params=query).json()["data"]

    def when(self, job, condition):
        """Return a job as it first is when a condition holds."""
        return wait_for(lambda: next(filter(condition, [self.job(job)]), None))

    def ended(self, job):
        return self.when(job, lambda now: now["status"] in ("completed", "failed"))

    def content(self, job, **query):
        response = self.get(f"/v1/videos/{job['id']}/content", params=query)
        assert response.status_code == 200, response.text
        return response.content


@contextmanager
def serving(pipeline, data_dir, options=None, *, works=True, **settings):
    """Run a server in this process, and yield a client. Unless it ``works``, its jobs only wait."""
    settings = ServerSettings(**{"port": 0, "data_dir": data_dir, **settings})
    stop = threading.Event()
    with open_server(settings, options or {}, pipeline, Runner(pipeline), ConsoleReporter(visible=False)) as server:
        worker = threading.Thread(target=server.worker.run, args=(lambda: not stop.is_set(),), daemon=True)
        if works:
            worker.start()
        try:
            with Client(server.url, settings.api_key) as client:
                client.pipeline = pipeline
                client.data_dir = data_dir
                yield client
        finally:
            stop.set()
            if works:
                getattr(pipeline, "release", stop).set()
                worker.join()


@contextmanager
def serve_command(log, *arguments, launcher=()):
    """Run ``h3q serve``, and yield its process and a client. Whatever is left of it is killed afterwards."""
    command = [sys.executable, *launcher, "-m", "h3q", "serve", "--port", 0, "--device", "cpu", *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    with log.open("w") as file:
        process = psutil.Popen(
            list(map(str, command)), stdout=file, stderr=subprocess.STDOUT, env=os.environ | loopback
        )
    try:
        wait_for(lambda: "serving on" in log.read_text() or process.poll() is not None, 300)
        match = re.search(r"serving on (\S+)", log.read_text())
        assert match, log.read_text()
        with Client(match[1]) as client:
            yield process, client
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.wait()


@contextmanager
def media_host(routes):
    """Run a mock host, which notes what it is ``asked``. A route gives bytes, a URL to redirect to, or a handler."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            answer = routes.get(self.path)
            if callable(answer):
                return answer(self)
            self.send_response({bytes: 200, str: 302}.get(type(answer), 404))
            if isinstance(answer, str):
                self.send_header("Location", answer)
            self.end_headers()
            if isinstance(answer, bytes):
                with suppress(ConnectionError):
                    self.wfile.write(answer)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        try:
            yield SimpleNamespace(address=address, url=f"http://{address}", asked=asked)
        finally:
            server.shutdown()
