"""The nodes, in a real ComfyUI's server on loopback. Set H3Q_COMFY_ROOT, and H3Q_COMFY_PYTHON if needed."""

import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.helpers import COMFY_PYTHON, COMFY_ROOT, edited, error

REPOSITORY = Path(__file__).parents[2]
MODES = {
    "cpu": ["--cpu", "--fp32-unet"],
    "cuda": [],  # ComfyUI's dynamic offloading
    "cuda_novram": ["--novram", "--disable-dynamic-vram"],
}


def test_a_clone_offers_the_nodes_without_importing_diffusers():
    script = (
        "import runpy, sys; print(*runpy.run_path(sys.argv[1])['NODE_DISPLAY_NAME_MAPPINGS'].values(), *sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", script, REPOSITORY / "__init__.py"], capture_output=True, text=True)
    assert run.stdout.startswith("h3q h3q validate "), run.stderr
    assert not {"diffusers", "transformers", "comfy"} & set(run.stdout.split())


class Server:
    def __init__(self, port, folder, on_gpu):
        self.url, self.folder, self.on_gpu, self.names = f"http://127.0.0.1:{port}", folder, on_gpu, count()

    def ask(self, path, body=None):
        request = urllib.request.Request(self.url + path, body if body is None else json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as answer:
            return json.loads(answer.read() or "null")

    def post(self, nodes):
        prompt = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}
        return self.ask("/prompt", {"prompt": prompt})["prompt_id"]

    def wait(self, job):
        for _ in range(2400):
            if done := self.ask(f"/history/{job}"):
                return done[job]
            time.sleep(0.05)
        pytest.fail("the workflow didn't finish")

    def start(self, *patches, model="int8", extras="", steps=3):
        nodes = {"0": ("UNETLoader", {"unet_name": f"{model}.safetensors", "weight_dtype": "default"})}
        for i, (kind, inputs) in enumerate(patches):
            nodes[str(i + 1)] = kind, inputs | {"model": [str(i), 0]}
        sampler = {
            "model": [str(len(patches)), 0],
            "positive": ["in", 0],
            "negative": ["in", 0],
            "latent_image": ["in", 1],
        }
        sampler |= {"seed": 1, "steps": steps, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
        path = str(self.folder / f"{next(self.names)}.safetensors")
        nodes |= {"in": ("TestInputs", {"extras": extras}), "sampler": ("KSampler", sampler)}
        return self.post(nodes | {"out": ("TestSave", {"latent": ["sampler", 0], "path": path})}), path

    def sample(self, *patches, **options):
        """The latents, or the message of the node that failed."""
        job, path = self.start(*patches, **options)
        failure = dict(self.wait(job)["status"]["messages"]).get("execution_error")
        return failure["exception_message"] if failure else load_file(path)["all"]


def node(attention="as trained", budget=2):
    return "H3Q", {"attention": attention, "attn_chunk_budget": budget}


def lora(kind="LoraLoaderModelOnly"):
    return kind, {"lora_name": "lora.safetensors", "strength_model": 1}


def allowed(comfy, result, *patches, extras="", **options):
    """BF16's rounding on the GPU. In FP32, twice what a last bit in the text does to ComfyUI's own ``result``.

    That bit flips some INT8 activations' codes, and the flips spread.
    """
    if comfy.on_gpu:
        return 2e-2
    return max(1e-5, 2 * error(comfy.sample(*patches, extras=f"{extras} nudged", **options), result))


@pytest.fixture(scope="module", params=MODES)
def comfy(request, tmp_path_factory):
    if not COMFY_ROOT or ("cuda" in request.param and not torch.cuda.is_available()):
        pytest.skip("needs a CUDA GPU" if COMFY_ROOT else "set H3Q_COMFY_ROOT to run this")
    folder = tmp_path_factory.mktemp("comfyui")
    for name in ("custom_nodes", "models/diffusion_models", "models/loras", "user", "web"):
        (folder / name).mkdir(parents=True)
    (folder / "custom_nodes" / "h3q").symlink_to(REPOSITORY)
    shutil.copy(Path(__file__).with_name("comfyui_test_nodes.py"), folder / "custom_nodes")
    files = {name: request.getfixturevalue("quantized")(name) for name in ("fp8", "nvfp4", "w4a8")}
    files |= {"int8": request.getfixturevalue("seven_blocks"), "bf16": request.getfixturevalue("native_file")}
    for name, path in files.items():
        (folder / "models" / "diffusion_models" / f"{name}.safetensors").symlink_to(path)
    damaged = folder / "models" / "diffusion_models" / "damaged.safetensors"
    edited(files["int8"], damaged, lambda tensors: tensors.pop("blocks.1.mlp.fc1.weight_scale"))
    factors, generator = {}, torch.Generator().manual_seed(0)
    for layer, outputs in (("0.attn.qkv_proj", 1536), ("1.mlp.fc1", 1024)):
        for half, shape in (("A", (4, 256)), ("B", (outputs, 4))):
            factors[f"diffusion_model.blocks.{layer}.lora_{half}.weight"] = torch.randn(shape, generator=generator) / 4
    save_file(factors, folder / "models" / "loras" / "lora.safetensors")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [COMFY_PYTHON, "main.py", "--listen", "127.0.0.1", "--port", port, "--disable-api-nodes"]
    command += MODES[request.param]
    command += ["--base-directory", folder, "--front-end-root", folder / "web", "--database-url", "sqlite:///:memory:"]
    server, log = Server(port, folder, "cuda" in request.param), folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(map(str, command), cwd=COMFY_ROOT, stdout=file, stderr=file) as process,
    ):
        try:
            while "To see the GUI" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield server
        finally:
            process.kill()


@pytest.mark.parametrize("model", ["int8", "bf16", "fp8", "nvfp4", "w4a8"])
def test_it_agrees_with_the_unpatched_model_with_and_without_a_lora(comfy, model):
    plain, adapted = comfy.sample(model=model), comfy.sample(lora(), model=model)
    ours, limit = comfy.sample(node(), model=model), allowed(comfy, adapted, lora(), model=model)
    assert 0 < error(ours, plain) < allowed(comfy, plain, model=model) < error(adapted, plain) / 2
    assert error(comfy.sample(lora(), node(), model=model), adapted) < limit
    assert error(comfy.sample(node(), lora(), model=model), adapted) < limit
    assert torch.equal(comfy.sample(node(budget=1e-6), model=model), ours)


def test_masks_and_keyframes(comfy):
    plain = comfy.sample(extras="mask keyframe")
    assert error(comfy.sample(node(), extras="mask keyframe"), plain) < allowed(comfy, plain, extras="mask keyframe")


def test_each_attention_is_close_and_distinct(comfy):
    kinds = "exact", "int8", "sol", "sol-int8", "vsa", "vsa-int8"
    exact, *others = (comfy.sample(node(kind), extras="mask keyframe") for kind in kinds)
    errors = {error(other, exact) for other in others}
    assert len(errors) == 5
    assert 0 < min(errors) < max(errors) < 0.1


def test_what_it_cant_honour_is_refused_by_name(comfy):
    assert "blocks.0.attn.qkv_proj" in comfy.sample(lora("LoraLoaderBypassModelOnly"), node())


def test_the_interrupt_button(comfy):
    job, _ = comfy.start(node(), steps=5000)
    time.sleep(2)
    comfy.ask("/interrupt", {})
    assert "execution_interrupted" in dict(comfy.wait(job)["status"]["messages"])
    assert comfy.sample(node(), steps=1).isfinite().all()


def test_the_validate_node_shows_the_findings(comfy):
    def findings(name, **source):
        job = comfy.post({"v": ("H3QValidate", {"checkpoint": f"{name}.safetensors", **source})})
        return comfy.wait(job)["outputs"]["v"]["text"][0]

    assert "blocks.1.mlp.fc1.weight_scale: missing" in findings("damaged")
    assert "passed" in findings("w4a8", source="bf16.safetensors").lower()
