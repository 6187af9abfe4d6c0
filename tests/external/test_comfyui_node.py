"""The nodes, in a real ComfyUI's server. Set H3Q_COMFY_ROOT, and H3Q_COMFY_PYTHON if it needs another Python.

H3Q_COMFY_NODES adds a folder that holds ComfyUI-GGUF, ComfyUI-KJNodes and ComfyUI-Spectrum-MiniMax-H3.
"""

import os
import shutil
import time
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import save_file

from support.checkpoint_files import convert_to_gguf
from support.comfyui_server import serving
from support.files import edited
from support.measures import error

pytestmark = [pytest.mark.needs("H3Q_COMFY_ROOT"), pytest.mark.slow]
needs_other_nodes = pytest.mark.needs("H3Q_COMFY_NODES")

REPOSITORY = Path(__file__).parents[2]
STEPS = 2
BLOCKS = 5  # in the BF16 model; the others have two
MODES = [
    pytest.param(["--cpu", "--fp32-unet"], id="cpu"),
    pytest.param([], id="cuda", marks=pytest.mark.gpu),  # with ComfyUI's dynamic offloading
    pytest.param(["--novram", "--disable-dynamic-vram"], id="cuda_novram", marks=pytest.mark.gpu),
]


def node(attention="auto", budget=2, **inputs):
    return "H3Q", {"attention": attention, "attn_chunk_budget": budget, **inputs}


def lora(name="lora"):
    return "LoraLoaderModelOnly", {"lora_name": f"{name}.safetensors", "strength_model": 1}


def bypass(name="lora"):
    return "LoraLoaderBypassModelOnly", {"lora_name": f"{name}.safetensors", "strength_model": 0.75}


def neighbour(name):
    """Return a stand-in from comfyui_test_nodes.py."""
    return "TestNeighbour", {"name": name}


def add_blocks(tensors):
    """Deepen a model, so that Sol-Attn has sparse blocks."""
    for name in [name for name in tensors if name.startswith("blocks.0.")]:
        for index in range(2, BLOCKS):
            tensors[name.replace("0", str(index), 1)] = tensors[name].roll(index, 0)


def write_adapters(folder):
    """Write a LoRA and a LoKr for two layers."""
    generator = torch.Generator().manual_seed(0)
    lora_tensors = {}
    lokr_tensors = {}
    for layer, outputs in (("0.attn.qkv_proj", 1536), ("1.mlp.fc1", 1024)):
        prefix = f"diffusion_model.blocks.{layer}"
        lora_tensors[f"{prefix}.lora_A.weight"] = torch.randn(4, 256, generator=generator) / 4
        lora_tensors[f"{prefix}.lora_B.weight"] = torch.randn(outputs, 4, generator=generator) / 8
        lora_tensors[f"{prefix}.alpha"] = torch.tensor(8.0)
        lokr_tensors[f"{prefix}.lokr_w1"] = torch.randn(16, 16, generator=generator) / 2
        lokr_tensors[f"{prefix}.lokr_w2"] = torch.randn(outputs // 16, 16, generator=generator) / 4
    save_file(lora_tensors, folder / "lora.safetensors")
    save_file(lokr_tensors, folder / "lokr.safetensors")


@pytest.fixture(scope="module", params=MODES)
def comfy(request, tmp_path_factory, quantized, native_file):
    folder = tmp_path_factory.mktemp("comfyui")
    custom_nodes = folder / "custom_nodes"
    models = folder / "models" / "diffusion_models"
    loras = folder / "models" / "loras"
    for path in (custom_nodes, models, loras, folder / "user", folder / "web"):
        path.mkdir(parents=True)

    (custom_nodes / "h3q").symlink_to(REPOSITORY)
    shutil.copy(Path(__file__).with_name("comfyui_test_nodes.py"), custom_nodes)
    if os.environ.get("H3Q_COMFY_NODES"):
        for package in Path(os.environ["H3Q_COMFY_NODES"]).iterdir():
            (custom_nodes / package.name).symlink_to(package)

    for name in ("int8", "fp8", "nvfp4", "w4a8"):
        (models / f"{name}.safetensors").symlink_to(quantized(name))
    (models / "source.safetensors").symlink_to(native_file)
    edited(native_file, models / "bf16.safetensors", add_blocks)
    edited(
        quantized("int8"), models / "damaged.safetensors", lambda tensors: tensors.pop("blocks.1.mlp.fc1.weight_scale")
    )
    save_file({"control_proj_in.weight": torch.ones(4, 4)}, models / "controlnet.safetensors")
    q8 = gguf.GGMLQuantizationType.Q8_0
    convert_to_gguf(native_file, models / "model.gguf", q8, lambda name: name.startswith("blocks."))
    write_adapters(loras)
    with serving(folder, request.param) as server:
        yield server


def expectation(comfy, *patches, extras="", **options):
    """Return ComfyUI's own latents, and the error that rounding allows.

    On a GPU that is BF16's. In FP32 it is twice what a last bit in the text does to ComfyUI's own result: that bit
    flips some INT8 activations' codes, and the flips spread.
    """
    expected = comfy.sample(*patches, extras=extras, **options).latents
    if comfy.on_gpu:
        return expected, 2e-2
    nudged = comfy.sample(*patches, extras=f"{extras} nudged", **options).latents
    return expected, max(1e-5, 2 * error(nudged, expected))


def in_either_order(comfy, patch, h3q_node=None, **options):
    """Sample with a node before h3q's and after it, check that the order changes nothing, and return one sample."""
    h3q_node = h3q_node or node()
    before = comfy.sample(patch, h3q_node, **options)
    after = comfy.sample(h3q_node, patch, **options)
    assert torch.equal(before.latents, after.latents)
    assert before.notes == after.notes
    return before


def check_keeps_effect(comfy, patch, rounding=0, **options):
    """Check that a node changes the latents with h3q as it does without, and return the sample.

    ``rounding`` is the share of that change by which h3q's way of making it may differ.
    """
    expected, limit = expectation(comfy, patch, **options)
    effect = error(comfy.sample(**options).latents, expected)
    assert effect > 2 * limit
    sample = in_either_order(comfy, patch, **options)
    assert error(sample.latents, expected) < limit + rounding * effect
    return sample


@pytest.mark.parametrize(
    "model", ["int8", "bf16", "fp8", "nvfp4", "w4a8", pytest.param("gguf", marks=needs_other_nodes)]
)
def test_it_agrees_with_comfyui_with_and_without_a_lora(comfy, model):
    expected, limit = expectation(comfy, model=model)
    ours = comfy.sample(node(), model=model)
    assert 0 < error(ours.latents, expected) < limit
    assert ours.comfyui_blocks == 0
    assert "multiplies some layers" not in ours.notes
    assert torch.equal(comfy.sample(node(budget=1e-6), model=model).latents, ours.latents)
    check_keeps_effect(comfy, lora(), model=model)


@pytest.mark.parametrize("model", ["fp8", "nvfp4", pytest.param("gguf", marks=needs_other_nodes)])
def test_packed_layers_run_as_int8_when_asked(comfy, model):
    usual = comfy.sample(bypass(), node(), model=model).latents
    as_int8 = comfy.sample(bypass(), node(quantize="int8"), model=model).latents
    assert 1e-4 < error(as_int8, usual) < 2e-2  # INT8 rounds each operand by about 1%
    assert torch.equal(comfy.sample(bypass(), node(quantize="int8", budget=1e-6), model=model).latents, as_int8)


def test_masks_and_keyframes(comfy):
    expected, limit = expectation(comfy, extras="mask keyframe")
    assert error(comfy.sample(node(), extras="mask keyframe").latents, expected) < limit


def test_each_attention_is_close_and_distinct(comfy):
    exact = comfy.sample(node("exact"), extras="mask keyframe").latents
    kinds = "int8", "sol", "sol-int8", "vsa", "vsa-int8"
    errors = {error(comfy.sample(node(kind), extras="mask keyframe").latents, exact) for kind in kinds}
    assert len(errors) == len(kinds)
    assert 0 < min(errors) < max(errors) < 0.1


@pytest.mark.parametrize(
    ("patch", "note"),
    [
        pytest.param(("ModelAttentionBackend", {"attention": "pytorch attention"}), "exact attention", id="backend"),
        pytest.param(neighbour("chunk_feed_forward"), "chunking", id="chunks"),
        pytest.param(
            ("MiniMaxChunkFeedForward", {"chunks": 2, "seq_threshold": 256}),
            "chunking",
            id="kjnodes_chunks",
            marks=needs_other_nodes,
        ),
        pytest.param(
            ("MiniMaxLowVRAMAttention", {"head_chunks": 2}), "chunking", id="kjnodes_low_vram", marks=needs_other_nodes
        ),
    ],
)
def test_it_takes_over_from_nodes_that_change_no_result(comfy, patch, note):
    sample = in_either_order(comfy, patch)
    assert torch.equal(sample.latents, comfy.sample(node()).latents)
    assert f"Taking over {note} from" in sample.notes


def test_it_takes_over_sparse_attention_with_that_nodes_settings(comfy):
    backend = "ModelAttentionBackend", {"attention": "pytorch attention"}
    followed = in_either_order(comfy, neighbour("sol_node"))
    exact = comfy.sample(node("exact")).latents
    assert followed.comfyui_blocks == 0
    assert "sol-int8 attention (tau 1.3)" in followed.notes
    assert "Taking over Sol-Attn from Model Sparse Attention" in followed.notes
    assert 0 < error(followed.latents, exact) < 0.1
    assert torch.equal(comfy.sample(backend, neighbour("sol_node"), node("exact")).latents, exact)


@pytest.mark.parametrize("name", ["sla_node", "negate_values"])
def test_attention_that_it_has_no_match_for_stays_unless_the_user_chooses_another(comfy, name):
    sample = in_either_order(comfy, neighbour(name))
    assert torch.equal(sample.latents, comfy.sample(neighbour(name)).latents)
    assert "has no match for" in sample.notes
    replaced = comfy.sample(neighbour(name), node("exact"))
    assert replaced.comfyui_blocks == 0
    assert "Taking over" in replaced.notes


@pytest.mark.parametrize("name", ["controlnet", "late_slot"])
def test_patches_of_block_slots_run_around_its_blocks(comfy, name):
    assert check_keeps_effect(comfy, neighbour(name)).comfyui_blocks == 0


@pytest.mark.parametrize("kind", ["EasyCache", "LazyCache", pytest.param("Spectrum", marks=needs_other_nodes)])
def test_step_caches_skip_steps_as_they_do_without_it(comfy, kind):
    patch = kind, {"reuse_threshold": 3, "start_percent": 0, "end_percent": 1, "verbose": False}
    if kind == "Spectrum":
        name = "SpectrumApplyMiniMaxH3"
        inputs = comfy.ask(f"/object_info/{name}")[name]["input"]["required"]
        patch = name, {key: spec[1]["default"] for key, spec in inputs.items() if key != "model"}
    steps = 8
    cached = comfy.sample(patch, steps=steps)
    sample = in_either_order(comfy, patch, steps=steps)
    expected, limit = expectation(comfy, patch, steps=steps)
    assert error(sample.latents, expected) < limit
    assert not torch.equal(sample.latents, comfy.sample(node(), steps=steps).latents)
    assert sample.comfyui_blocks == 0 < cached.comfyui_blocks < steps * BLOCKS


@pytest.mark.parametrize("model", ["int8", "bf16", pytest.param("gguf", marks=needs_other_nodes)])
def test_a_bypass_lora_runs_beside_the_weights(comfy, model):
    # Beside an INT8 layer, h3q rounds the LoRA's input and first factor to INT8, each by under 1%. ComfyUI doesn't.
    sample = check_keeps_effect(comfy, bypass(), rounding=0.015 if model == "int8" else 0, model=model)
    assert sample.comfyui_blocks == 0
    assert "multiplies some layers" not in sample.notes


@pytest.mark.parametrize(
    ("patch", "model"), [(bypass("lokr"), "int8"), (neighbour("scale_layers"), "bf16")], ids=["lokr", "patched"]
)
def test_comfyui_multiplies_the_layers_that_h3q_cant(comfy, patch, model):
    sample = check_keeps_effect(comfy, patch, model=model)
    assert sample.comfyui_blocks == 0
    assert "multiplies some layers" in sample.notes
    assert torch.equal(comfy.sample(patch, node(budget=1e-6), model=model).latents, sample.latents)


def test_only_the_block_that_it_cant_run_is_left_to_comfyui(comfy):
    sample = check_keeps_effect(comfy, neighbour("scale_one_mlp"))
    assert sample.comfyui_blocks == STEPS
    assert "Blocks left to ComfyUI: 4, since mlp is patched by" in sample.notes


def test_an_fp16_model_is_left_to_comfyui(comfy):
    half = "ModelComputeDtype", {"dtype": "fp16"}
    sample = comfy.sample(half, node(), steps=1)
    assert sample.comfyui_blocks == BLOCKS
    assert "float16" in sample.notes


def test_without_kernels_the_model_is_returned_as_it_came(comfy):
    if comfy.on_gpu:
        assert "Kernels: Triton" in comfy.sample(node()).notes
        return
    try:
        sample = comfy.sample(neighbour("usual_kernels"), node("int8"))
    finally:
        comfy.sample(neighbour("pytorch_kernels"), steps=1)
    assert torch.equal(sample.latents, comfy.sample().latents)
    assert sample.comfyui_blocks == BLOCKS * STEPS
    assert "The model is unchanged" in sample.notes


def test_the_validate_node_shows_the_findings(comfy):
    def findings(name, **source):
        job = comfy.post({"validate": ("H3QValidate", {"checkpoint": f"{name}.safetensors", **source})})
        return comfy.wait(job)["outputs"]["validate"]["text"][0]

    assert "blocks.1.mlp.fc1.weight_scale: missing" in findings("damaged")
    assert "ControlNet" in findings("controlnet")
    assert "passed" in findings("w4a8", source="source.safetensors").lower()


def test_the_interrupt_button(comfy):
    job, _ = comfy.start(node(), steps=5000)
    time.sleep(2)
    comfy.ask("/interrupt", {})
    assert "execution_interrupted" in dict(comfy.wait(job)["status"]["messages"])
    assert comfy.sample(node(), steps=1).latents.isfinite().all()
