"""Each kind of transformer file opens as the weights that it was made from, or is refused by its right name."""

import json
import math
import re

import pytest
import torch
import torch.nn.functional as F

import h3q
from h3q.checkpoint.source import locate
from support.checkpoint_files import drop, save, save_gguf, small_model
from support.convrot import int8_weight, rotated
from support.decoded import assert_holds, decoded_tensors
from support.files import marker, write_shards
from support.kitchen import is_block_weight, kitchen_tensors

DIFFUSERS_NAMES = {
    "^video_patch_proj": "proj_in",
    "^audio_patch_proj": "audio_proj_in",
    "^condition_proj": "context_embedder",
    "^time_embedder.proj_in": "time_embedder.linear_1",
    "^time_embedder.proj_out": "time_embedder.linear_2",
    "^final_layer.video_out": "proj_out",
    "^final_layer.audio_out": "audio_proj_out",
    "^final_layer.adaln_proj": "norm_out",
    "^final_layer": "norm_out",
    "^blocks": "transformer_blocks",
    "^token_refiner.blocks": "token_refiner.refiner_blocks",
    "([qk])_norm": r"norm_\1",
    "out_proj": "to_out.0",
    r"\.([qkv])_proj": r".to_\1",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
}


def passes(path):
    return h3q.validate(path, progress=False).errors == []


def split_qkv(tensors):
    result = {}
    for name, tensor in tensors.items():
        if "qkv_proj" in name:
            result |= {name.replace("qkv", part): rows for part, rows in zip("qkv", tensor.chunk(3), strict=True)}
        else:
            result[name] = tensor
    return result


def fused_qkv(tensors):
    result = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.[qkv]_proj", name)}
    for name in (name for name in tensors if ".q_proj" in name):
        parts = [tensors[name.replace("q_proj", f"{part}_proj")].float() for part in "qkv"]
        result[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    return result


def swap_fc1(tensors):
    return tensors | {name: torch.cat(t.chunk(2)[::-1]) for name, t in tensors.items() if name.endswith("fc1.weight")}


def diffusers_names(tensors):
    result = {}
    for name, tensor in drop("rope.inv_freq")(tensors).items():
        for old, new in DIFFUSERS_NAMES.items():
            name = re.sub(old, new, name)
        result[name] = tensor
    return result


def quantize_blocks(tensors, encode):
    """Return the stored tensors and the values that they stand for. ``encode`` gives both for one weight."""
    stored = dict(tensors)
    values = dict(tensors)
    for name in filter(is_block_weight, tensors):
        parts, values[name] = encode(tensors[name].float())
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    return stored, values


def by_kitchen(format):
    def encode(weight):
        parts, packed = kitchen_tensors(weight, format)
        return parts, packed.dequantize()

    return encode


def scaled_fp8(suffix, block):
    """SGLang's FP8, with no marker and a scale for each block of rows and columns."""

    def encode(weight):
        size = tuple(min(pair) for pair in zip(block, weight.shape, strict=True))
        scale = F.max_pool2d(weight.abs()[None], size)[0] / 448
        spread = scale.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, suffix: scale}, codes.float() * spread

    return encode


def int8_fast(rotation, **fields):
    def encode(weight):
        codes, scale = int8_weight(weight, rotation)
        parts = {"weight": codes, "weight_scale": scale}
        if fields:
            parts["comfy_quant"] = marker(**fields)
        return parts, rotated(codes * scale, rotation)

    return encode


ENCODERS = {
    **{format: by_kitchen(format) for format in ("int8", "int8 one scale", "fp8", "nvfp4", "mxfp8", "w4a4", "w6a8")},
    "fp8 by tensor": scaled_fp8("weight_scale", (math.inf, math.inf)),
    "fp8 by row": scaled_fp8("weight_scale", (1, math.inf)),
    "fp8 by block": scaled_fp8("weight_scale_inv", (128, 128)),
}


@pytest.mark.parametrize("format", ENCODERS)
def test_a_quantized_diffusers_folder(tmp_path, format):
    stored, values = quantize_blocks(swap_fc1(split_qkv(small_model(blocks=1))), ENCODERS[format])
    folder = save(diffusers_names(stored), tmp_path / "diffusion_pytorch_model.safetensors").parent
    assert_holds(folder, swap_fc1(fused_qkv(values)), tolerance=1e-5)
    assert h3q.validate(folder, execute=True, device="cpu", progress=False).errors == []


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_plain_fp8_cast_of_every_tensor(tmp_path, dtype):
    source = small_model()
    cast = {name: tensor.to(dtype) for name, tensor in drop("rope.inv_freq")(source).items()}
    tensors = source | cast
    path = save(tensors, tmp_path / "model")
    assert_holds(path, tensors)
    assert passes(path)


def test_fp8_codes_that_lost_their_scales_are_not_taken_for_a_cast(tmp_path):
    stored, _ = quantize_blocks(small_model(), ENCODERS["fp8 by tensor"])
    path = save({name: tensor for name, tensor in stored.items() if "scale" not in name}, tmp_path / "model")
    with pytest.raises(h3q.H3QError, match="no marker says how it was quantized"):
        decoded_tensors(path)


@pytest.mark.parametrize(
    ("encode", "metadata"),
    [
        (int8_fast(256, convrot=True, per_row=True), None),
        (int8_fast(1, convrot=False), None),
        (int8_fast(1), {"int8_quantized": "true"}),
    ],
)
def test_int8_fasts_older_files(tmp_path, encode, metadata):
    stored, values = quantize_blocks(small_model(), encode)
    path = save(stored, tmp_path / "model", metadata)
    assert_holds(path, values, tolerance=1e-6)
    assert h3q.inspect(path)["loads_in"]["ComfyUI"].startswith("no")


def test_packed_input_and_time_layers(tmp_path):
    stored = small_model()
    values = dict(stored)
    for layer in ("video_patch_proj", "audio_patch_proj", "condition_proj", "time_embedder.proj_in"):
        parts, values[f"{layer}.weight"] = ENCODERS["nvfp4"](stored[f"{layer}.weight"].float())
        stored |= {f"{layer}.{suffix}": part for suffix, part in parts.items()}
    assert_holds(save(stored, tmp_path / "model"), values, tolerance=1e-6)


def test_a_gguf_file_with_even_its_norms_packed(tmp_path):
    tensors = {f"model.diffusion_model.{name}": tensor for name, tensor in small_model().items()}
    values = save_gguf(tensors, tmp_path / "model.gguf", packed=lambda name: True)
    assert_holds(tmp_path, {name.removeprefix("model.diffusion_model."): value for name, value in values.items()})
    assert passes(tmp_path / "model.gguf")


@pytest.mark.parametrize("rotation", [256, 1])
def test_a_convrot_gguf_file(tmp_path, rotation):
    stored, values = quantize_blocks(small_model(), int8_fast(rotation))
    declaration = {"format": "int8_tensorwise", "convrot": True, "weight_rotated": rotation > 1}
    fields = {f"comfy.gguf.quant.{name}": declaration for name in filter(is_block_weight, stored)}
    stored |= {name: scale.T for name, scale in stored.items() if name.endswith("_scale")}
    save_gguf(stored, tmp_path / "model.gguf", fields=fields)
    assert_holds(tmp_path / "model.gguf", values, tolerance=1e-6)


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "net.", "dit.", ""])
def test_an_all_in_one_checkpoint(tmp_path, caplog, prefix):
    stored, values = quantize_blocks(small_model(), int8_fast(1))
    layers = [prefix + name.removesuffix(".weight") for name in filter(is_block_weight, stored)]
    declarations = {layer: {"format": "int8_tensorwise"} for layer in (*layers, "text_encoders.qwen.mlp")}
    others = {"vae.decoder.conv_in.weight": torch.ones(2), "text_encoders.qwen.mlp.weight": torch.ones(2).char()}
    if prefix:
        others["trainer.step"] = torch.ones(1)
    tensors = {prefix + name: tensor for name, tensor in stored.items()} | others
    path = save(tensors, tmp_path / "model", {"_quantization_metadata": json.dumps({"layers": declarations})})
    assert_holds(path, values, tolerance=1e-6)
    assert all(name in caplog.text for name in others)
    assert passes(path)


def test_frequencies_are_computed_if_they_are_missing(tmp_path):
    tensors = small_model()
    path = save(drop("rope.inv_freq")(tensors), tmp_path / "model")
    assert_holds(path, tensors, tolerance=1e-7)
    assert "rope.inv_freq" in h3q.inspect(path)["loads_in"]["ComfyUI"]


def test_shards_without_an_index(tmp_path):
    tensors = small_model()
    folder = write_shards(tensors, tmp_path / "shards")
    (folder / "model.safetensors.index.json").unlink()
    assert_holds(folder, tensors, qkv_order="native")
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(h3q.H3QError, match="all its shards"):
        decoded_tensors(folder)


def time_embedding(tensors, t):
    angles = t[:, None] * 10000 ** (-torch.arange(128) / 128)
    x = torch.cat((angles.cos(), angles.sin()), dim=1)
    for layer in ("time_embedder.proj_in", "time_embedder.proj_out"):
        x = F.silu(F.linear(x, tensors[f"{layer}.weight"].float(), tensors[f"{layer}.bias"].float()))
    return x


def with_narrow_adaln(tensors, rank):
    return tensors | {name: t[:, :rank] for name, t in tensors.items() if name.endswith("adaln_proj.linear.weight")}


@pytest.mark.parametrize("publisher", ["FastVideo", "DynTime"])
def test_a_low_rank_adaln_becomes_a_curve_table(tmp_path, publisher):
    tensors = with_narrow_adaln(small_model(), 16)
    basis = torch.linalg.qr(torch.randn(32, 16)).Q
    curve = time_embedding(tensors, torch.linspace(0, 1, 1025))
    if publisher == "FastVideo":
        stored = diffusers_names(swap_fc1(split_qkv(tensors))) | {"adaln_basis.weight": basis.T}
        table = curve @ basis
    else:
        mean = torch.randn(32)
        stored = split_qkv(tensors) | {"adaln_curve_basis": basis, "adaln_curve_mean": mean}
        table = (curve - mean) @ basis
    expected = {name: tensor for name, tensor in tensors.items() if "time_embedder" not in name}
    path = save(stored, tmp_path / "model")
    assert_holds(path, expected | {"adaln_t_table": table}, tolerance=1e-6)
    output = h3q.quantize(path, tmp_path / "out", progress=False)
    assert h3q.validate(output, src=path, progress=False).errors == []


def test_a_pruned_diffusers_folder(tmp_path):
    tensors = {name: t for name, t in with_narrow_adaln(small_model(), 8).items() if "time_embedder" not in name}
    table = torch.randn(1025, 8)
    stored = diffusers_names(swap_fc1(split_qkv(tensors))) | {"time_embedder.table": table}
    stored = {name.replace("linear.bias", "folded_bias"): tensor for name, tensor in stored.items()}
    save(stored, tmp_path / "diffusion_pytorch_model.safetensors")
    save({"adaln_basis": torch.randn(8, 32), "adaln_mean": torch.randn(32)}, tmp_path / "adaln_affine.safetensors")
    assert_holds(tmp_path, tensors | {"adaln_t_table": table}, tolerance=1e-7)


@pytest.mark.parametrize("folders", [("transformer", "transformer_ref"), ("FL2VA/transformer", "Ref2VA/transformer")])
def test_a_model_folder_stands_for_the_tasks_transformer(tmp_path, folders):
    fl2va, ref2va = (save({}, tmp_path / name / "model.safetensors").parent for name in folders)
    assert locate(tmp_path) == locate(tmp_path, "t2va") == fl2va
    assert locate(tmp_path, "ref2va") == ref2va
    (fl2va / "model.safetensors").unlink()
    assert locate(tmp_path) == ref2va


@pytest.mark.parametrize(
    ("suffix", "format"),
    [
        ("weight.quant_state.bitsandbytes__nf4", "bitsandbytes NF4"),
        ("weight._data", "quanto"),
        ("_weight_qdata", "torchao"),
        ("packed_weight_indices", "OrbitQuant"),
        ("wscales", "SVDQuant"),
        ("qweight", "AutoRound"),
    ],
)
@pytest.mark.parametrize("component", ["transformer", "text encoder"])
def test_a_format_with_its_own_runtime_is_refused_by_name(tmp_path, suffix, format, component):
    layer, remedy = "blocks.0.adaln_proj.linear", "minimax_h3_fl2va_pruned_int8_convrot"
    if component == "text encoder":
        layer, remedy = "model.layers.0.self_attn.q_proj", "qwen3vl_32b_minimax_h3_nvfp4_awq"
    path = save({f"{layer}.{suffix}": torch.ones(4).byte()}, tmp_path / "model")
    for command in (h3q.inspect, h3q.validate, h3q.load_transformer, lambda path: h3q.quantize(path, tmp_path / "out")):
        with pytest.raises(h3q.H3QError, match=f"{format}.* needs its own runtime.*{remedy}"):
            command(path)


@pytest.mark.parametrize(
    ("encode", "format"),
    [(int8_fast(1, quarot=True), "QuaRot"), (int8_fast(1, format="int3"), "int3"), (int8_fast(256), "unmarked INT8")],
)
def test_a_file_in_an_unknown_format_is_not_called_faulty(tmp_path, encode, format):
    path = save(quantize_blocks(small_model(), encode)[0], tmp_path / "model")
    for command in (h3q.inspect, h3q.validate, h3q.load_transformer):
        with pytest.raises(h3q.H3QError, match=f"is in the .*{format}"):
            command(path)


def test_another_programs_container_is_named(tmp_path):
    (tmp_path / "model.cmf").write_bytes(b"not one of h3q's containers")
    with pytest.raises(h3q.H3QError, match="CMF format"):
        h3q.inspect(tmp_path / "model.cmf")


def test_incomplete_separate_projections_are_refused(tmp_path):
    path = save(drop("blocks.1.attn.k_proj.weight")(split_qkv(small_model())), tmp_path / "model")
    with pytest.raises(h3q.H3QError, match=r"blocks\.1\.attn\.k_proj\.weight is missing"):
        decoded_tensors(path)
