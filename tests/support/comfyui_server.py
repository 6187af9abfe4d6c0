"""A real ComfyUI server on loopback, and the workflows that tests send to it."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from support.sources import COMFY_PYTHON, COMFY_ROOT

PATIENCE_SECONDS = 180


class Sample(NamedTuple):
    latents: torch.Tensor
    notes: str  # the text in the h3q node's box
    comfyui_blocks: int  # how many times ComfyUI ran a block of its own


class Server:
    def __init__(self, port, folder, on_gpu):
        self.url = f"http://127.0.0.1:{port}"
        self.folder = folder
        self.on_gpu = on_gpu
        self.numbers = count()

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.url + path, data), timeout=30) as answer:
            return json.loads(answer.read() or "null")

    def post(self, nodes):
        """Queue a workflow, given as each node's class and inputs, and return the job."""
        prompt = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}
        return self.ask("/prompt", {"prompt": prompt, "client_id": "tests"})["prompt_id"]

    def wait(self, job):
        """Return a job's history once it has ended."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            history = self.ask(f"/history/{job}")
            if history:
                return history[job]
            time.sleep(0.05)
        pytest.fail("the workflow didn't finish")

    def start(self, *patches, model="bf16", extras="", steps=2):
        """Queue a loader, these nodes in turn, and a sampler. Return the job and the path of its latents."""
        number = next(self.numbers)
        if model == "gguf":
            nodes = {"loader": ("UnetLoaderGGUF", {"unet_name": "model.gguf"})}
        else:
            nodes = {"loader": ("UNETLoader", {"unet_name": f"{model}.safetensors", "weight_dtype": "default"})}
        last = "loader"
        for position, (kind, inputs) in enumerate(patches):
            name = f"{number}.{position}"  # a new name keeps the h3q node out of ComfyUI's cache
            nodes[name] = kind, inputs | {"model": [last, 0]}
            last = name
        sampler = {"model": [last, 0], "positive": ["in", 0], "negative": ["in", 0], "latent_image": ["in", 1]}
        sampler |= {"seed": 1, "steps": steps, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
        path = self.folder / f"{number}.safetensors"
        nodes["in"] = "TestInputs", {"extras": extras}
        nodes["sampler"] = "KSampler", sampler
        nodes["out"] = "TestSave", {"latent": ["sampler", 0], "path": str(path)}
        return self.post(nodes), path

    def sample(self, *patches, **options):
        """Run the workflow of ``start`` to its end."""
        job, path = self.start(*patches, **options)
        failure = dict(self.wait(job)["status"]["messages"]).get("execution_error")
        if failure:
            pytest.fail("".join([*failure["traceback"][-8:], failure["exception_message"]]))
        record = json.loads(path.with_suffix(".json").read_text())
        return Sample(load_file(path)["all"], "\n".join(record["notes"]), record["modulations"] // 2)


@contextmanager
def serving(folder, arguments):
    """Run ComfyUI with ``folder`` as its base. On a CPU, h3q is told to use its PyTorch twins."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    on_gpu = "--cpu" not in arguments
    command = [COMFY_PYTHON, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes", *arguments]
    command += ["--base-directory", folder, "--front-end-root", folder / "web", "--database-url", "sqlite:///:memory:"]
    environment = os.environ | {"H3Q_KERNELS": "auto" if on_gpu else "torch"}
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=COMFY_ROOT, env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            while "To see the GUI" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield Server(port, folder, on_gpu)
        finally:
            process.kill()
