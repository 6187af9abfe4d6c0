"""A LoRA beside the weights, against the same LoRA merged by hand into a float file."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import h3q
from support.helpers import edited, error, packed_inputs, predict

LINEARS = [f"blocks.{i}.{x}" for i in (0, 1) for x in ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")]
RANK = 8


@pytest.fixture
def factors(native_file):
    tensors = load_file(native_file)
    shapes = {name: tensors[f"{name}.weight"].shape for name in [*LINEARS, "blocks.0.adaln_proj.linear"]}
    return {name: (torch.randn(RANK, k) / k**0.5, torch.randn(n, RANK) / 8) for name, (n, k) in shapes.items()}


def diffusers_modules(name, up):
    name = name.replace("blocks", "transformer_blocks").replace("out_proj", "to_out.0").replace("mlp.fc2", "ff.net.2")
    if "qkv" in name:
        return {name.replace("qkv_proj", f"to_{part}"): rows for part, rows in zip("qkv", up.chunk(3), strict=True)}
    return {name.replace("mlp.fc1", "ff.net.0.proj"): torch.cat(up.chunk(2)[::-1]) if "fc1" in name else up}


def per_head(name, up):
    return {name: up.view(3, -1, 128, RANK).transpose(0, 1).flatten(0, 2) if "qkv" in name else up}


A_B, DOWN_UP, PEFT = (
    ("lora_A.weight", "lora_B.weight"),
    ("lora_down.weight", "lora_up.weight"),
    "lora_{}.default.weight",
)
LAYOUTS = {
    "comfyui": ("diffusion_model.", A_B, lambda name, up: {name: up}),
    "bare": ("", A_B, lambda name, up: {name: up}),
    "kohya": ("lora_unet_", DOWN_UP, lambda name, up: {name.replace(".", "_"): up}),
    "diffsynth": ("", (PEFT.format("A"), PEFT.format("B")), per_head),
    "diffusers": ("transformer.", A_B, diffusers_modules),
    "diffusers ref": ("transformer_ref.", A_B, diffusers_modules),
    "peft": ("", (PEFT.format("A"), PEFT.format("B")), diffusers_modules),
    "alibaba": ("", DOWN_UP, diffusers_modules),
}


def write_lora(path, factors, layout="comfyui", alpha=None, metadata=None):
    (prefix, (a, b), modules), tensors = LAYOUTS[layout], {}
    for name, (down, up) in factors.items():
        for module, rows in modules(name, up).items():
            tensors |= {f"{prefix}{module}.{a}": down.clone(), f"{prefix}{module}.{b}": rows.clone()}
            tensors |= {f"{prefix}{module}.alpha": torch.tensor(alpha)} if alpha else {}
    save_file(tensors, path, metadata)
    return path


def merged(source, target, factors, scale):
    def merge(tensors):
        for name, (down, up) in factors.items():
            tensors[f"{name}.weight"] = tensors[f"{name}.weight"].float() + scale * up @ down

    return edited(source, target, merge)


def run(path, device="cpu", dtype=torch.float32, **options):
    return predict(h3q.load_transformer(path, device=device, dtype=dtype, **options), packed_inputs(device=device))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(native_file, factors, tmp_path, layout):
    expected = run(merged(native_file, tmp_path / "merged.safetensors", factors, 0.7))
    assert error(run(native_file), expected) > 0.02
    lora = write_lora(tmp_path / "lora.safetensors", factors, layout)
    assert error(run(native_file, loras=[(lora, 0.7)]), expected) < 1e-5


@pytest.mark.parametrize(
    ("saved", "override", "scale", "source"),
    [
        ({}, (), 1, "the rank"),
        ({"metadata": {"alpha": "4"}}, (), 0.5, "its metadata"),
        ({"alpha": 2.0, "metadata": {"alpha": "4"}}, (), 0.25, "its tensors"),
        ({"alpha": 2.0}, (16,), 2, "the command"),
    ],
)
def test_alpha(native_file, factors, tmp_path, caplog, saved, override, scale, source):
    lora = write_lora(tmp_path / "lora.safetensors", factors, **saved)
    expected = run(merged(native_file, tmp_path / "merged.safetensors", factors, scale))
    assert error(run(native_file, loras=[(lora, 1.0, *override)]), expected) < 1e-5
    assert f"9 layers matched, strength 1, effective scale {scale}, alpha from {source}" in caplog.text


def test_several_add_up(native_file, factors, tmp_path):
    loras = [(write_lora(tmp_path / f"{x}.safetensors", factors, x), s) for x, s in (("kohya", 1.0), ("peft", -0.25))]
    assert error(run(native_file, loras=loras), run(merged(native_file, tmp_path / "m.sft", factors, 0.75))) < 1e-5


@pytest.mark.parametrize("format", ["int8", "fp8", "w4a8", "nvfp4"])
def test_quantized_fused_chunked_and_streamed(native_file, quantized, factors, tmp_path, device, format):
    path, lora = quantized(format), write_lora(tmp_path / "lora.safetensors", factors)
    options = {"device": device, "dtype": torch.bfloat16}
    rounding = error(run(path, **options), run(native_file))
    adapted = run(path, loras=[lora], **options)
    assert error(adapted, run(merged(native_file, tmp_path / "m.safetensors", factors, 1))) < 2 * rounding
    for way in ({"fuse": False}, {"attn_chunk_budget": 1e-4}, {"offload_to_cpu": True}):
        assert torch.equal(run(path, loras=[lora], **options, **way), adapted), way


def test_quantize_merges_in_float_first(native_file, factors, tmp_path):
    factors = {name: factors[name] for name in LINEARS}
    lora, by_hand = write_lora(tmp_path / "l.sft", factors), merged(native_file, tmp_path / "m.sft", factors, 0.5)
    options = {"device": "cpu", "progress": False}
    ours = load_file(h3q.quantize(native_file, tmp_path / "a.safetensors", loras=[(lora, 0.5)], **options))
    for name, expected in load_file(h3q.quantize(by_hand, tmp_path / "b.safetensors", **options)).items():
        assert error(ours[name], expected) < 1e-3, name


def test_an_adaln_lora_on_a_pruned_model_needs_the_unpruned_file(native_file, factors, tmp_path):
    lora, options = write_lora(tmp_path / "l.sft", factors), {"prune": True, "device": "cpu", "progress": False}
    pruned = h3q.quantize(native_file, tmp_path / "p.safetensors", keep=["blocks.0"], **options)
    with pytest.raises(h3q.H3QError, match="unpruned"):
        run(pruned, loras=[lora])
    expected = run(merged(native_file, tmp_path / "m.safetensors", factors, 1))
    assert error(run(pruned, loras=[lora], unpruned=native_file), expected) < 2 * error(run(pruned), run(native_file))


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("diffusion_model.blocks.9.mlp.fc1.lora_A.weight", torch.ones(2, 2), r"blocks\.9\.mlp\.fc1"),
        ("diffusion_model.blocks.0.mlp.fc1.dora_scale", torch.ones(2), "dora_scale"),
        ("diffusion_model.blocks.0.mlp.fc1.lora_A.weight", torch.ones(RANK, 3), r"has factors .* for .*fc1"),
        ("diffusion_model.blocks.0.mlp.fc1.lora_A.weight", torch.full((RANK, 256), torch.nan), "NaN"),
    ],
)
def test_refusals(native_file, factors, tmp_path, key, tensor, message):
    lora = edited(write_lora(tmp_path / "a.sft", factors), tmp_path / "bad.sft", lambda t: t | {key: tensor})
    with pytest.raises(h3q.H3QError, match=rf"bad\.sft.*{message}"):
        run(native_file, loras=[lora])
