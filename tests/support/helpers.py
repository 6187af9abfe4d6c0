"""Oracles and fixtures written from the formats' descriptions, sharing no code with h3q."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

DATA = Path(__file__).parents[1] / "data"
COMFY_ROOT, COMFY_PYTHON = os.environ.get("H3Q_COMFY_ROOT"), os.environ.get("H3Q_COMFY_PYTHON", sys.executable)
FLOAT_TYPES = [torch.bfloat16, torch.float16, torch.float32]


def error(value, reference):
    """Relative L2."""
    value, reference = value.double().cpu(), reference.double().cpu()
    return float((value - reference).norm() / reference.norm())


def raw(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def golden(name):
    for folder in (DATA, Path(os.environ.get("H3Q_GOLDEN", DATA))):
        if (path := folder / f"{name}.safetensors").exists():
            return path
    pytest.skip("set H3Q_GOLDEN to run this")


def rotation_matrix(size):
    """The closed form: the sign flips for each base-4 digit of i XOR j that is 3."""
    xor = torch.arange(size)[:, None] ^ torch.arange(size)
    threes = sum((xor >> shift & 3) == 3 for shift in range(0, 16, 2))
    return (-1.0) ** threes.double() / size**0.5


def rotated(x, size):
    return (x.double().unflatten(-1, (-1, size)) @ rotation_matrix(size).to(x.device)).flatten(-2)


def int8_weight(weight, group=256):
    v = rotated(weight, group)
    scale = v.abs().amax(1, keepdim=True) / 127
    return (v / scale).round().to(torch.int8), scale.float()


def outlier_heavy(rows, width, device="cpu"):
    x = torch.randn(rows, width, device=device)
    x[:, :: width // 5] *= 70
    x[:: max(1, rows // 3)] *= 1000
    return x


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def edited(source, target, edit=lambda tensors: None, metadata=None):
    tensors = {name: tensor.clone() for name, tensor in load_file(source).items()}
    tensors = result if isinstance(result := edit(tensors), dict) else tensors
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, target, metadata or metadata_of(source))
    return target


def write_shards(tensors, folder, stem="model", count=3):
    folder.mkdir(exist_ok=True)
    shards = {name: f"{stem}-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name].contiguous() for name in tensors if shards[name] == shard}, folder / shard)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def official_order(tensors, head_dim=128):
    def group(weight):
        return weight.view(3, -1, head_dim, weight.shape[1]).transpose(0, 1).reshape(weight.shape)

    return {name: group(w) if name.endswith("qkv_proj.weight") else w for name, w in tensors.items()}


def write_native(folder, path):
    """A diffusers transformer under ComfyUI's names and row orders."""
    source = load_file(folder / "diffusion_pytorch_model.safetensors")
    starts = {
        "proj_in": "video_patch_proj",
        "audio_proj_in": "audio_patch_proj",
        "context_embedder": "condition_proj",
        "proj_out": "final_layer.video_out",
        "audio_proj_out": "final_layer.audio_out",
        "transformer_blocks": "blocks",
        "norm_out": "final_layer",
    }
    middles = {
        "linear_1": "proj_in",
        "linear_2": "proj_out",
        "refiner_blocks": "blocks",
        "norm_q": "q_norm",
        "norm_k": "k_norm",
        "to_out.0": "out_proj",
        "to_q": "qkv_proj",
        "ff.net.0.proj": "mlp.fc1",
        "ff.net.2": "mlp.fc2",
        "final_layer.linear": "final_layer.adaln_proj.linear",
    }
    tensors = {"rope.inv_freq": 1 / 10000 ** (torch.arange(16) / 16)}
    for name, tensor in source.items():
        if ".to_k." in name or ".to_v." in name:
            continue
        if ".to_q." in name:
            tensor = torch.cat([source[name.replace("to_q", f"to_{part}")] for part in "qkv"])
        if "ff.net.0" in name:
            tensor = torch.cat(tensor.chunk(2)[::-1])
        start, _, rest = name.partition(".")
        name = f"{starts.get(start, start)}.{rest}"
        for old, new in middles.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    save_file(tensors, path, {"author": "tests"})
    return path


def packed_inputs(tokens=300, batch=1, device="cpu", text=7, text_dim=32):
    """Arguments of the transformer's forward, with the modalities scattered and three timesteps."""
    generator = torch.Generator().manual_seed(1)
    text_rows, audio_rows, video_rows = torch.randperm(tokens, generator=generator).tensor_split((text, text + 10))
    tags = torch.zeros(tokens, dtype=torch.long)
    tags[text_rows], tags[audio_rows] = 1, 2
    inputs = {
        "hidden_states": torch.randn(batch, len(video_rows), 96, generator=generator),
        "audio_hidden_states": torch.randn(batch, len(audio_rows), 32, generator=generator),
        "encoder_hidden_states": torch.randn(batch, text, text_dim, generator=generator),
        "timestep": torch.tensor([0.08, 0.25, 0.999]),
        "timestep_indices": torch.randint(3, (tokens,), generator=generator),
        "token_tags": tags,
        "position_ids": 40 * torch.rand(tokens, 3, generator=generator, dtype=torch.float64),
        "video_indices": video_rows,
        "audio_indices": audio_rows,
        "text_indices": text_rows,
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def h3_inputs(grid=(7, 6, 10), sigma=0.5, device="cpu", batch=1, keyframes=()):
    """The same for 70 rows of text, keyframes, 74 of audio and a video, as diffusers packs them."""
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    sizes = grid[0], 2 * grid[1], 2 * grid[2], 37, (1, 2, 2), 2
    packed = MiniMaxH3PrepareLayoutStep.build_packed_sequence(torch.ones(70), *sizes, 2, 0, keyframes)
    inputs = dict(
        zip(("position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"), packed, strict=False)
    )
    generator = torch.Generator().manual_seed(1)
    for name, rows, width in (("", "video", 96), ("audio_", "audio", 32), ("encoder_", "text", 32)):
        inputs[f"{name}hidden_states"] = torch.randn(batch, len(inputs[f"{rows}_indices"]), width, generator=generator)
    inputs |= {"timestep": torch.tensor([1 - sigma, 0.7]), "timestep_indices": (inputs["token_tags"] == 2).long()}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def predict(model, inputs):
    """Video and audio predictions as one vector."""
    with torch.no_grad():
        return torch.cat([part.flatten() for part in model(**inputs, return_dict=False)])


def golden_error(model, name, case, mode, outputs=None):
    """The worse of the video and audio errors against ComfyUI's output."""
    io = load_file(DATA / "h3_tiny_io.safetensors") | (outputs or {})
    inputs = {key.rpartition(".")[2]: value for key, value in io.items() if key.startswith(f"packed.{case}.")}
    video, audio = model(**inputs, encoder_hidden_states=io["in.text"], return_dict=False)
    video = video[0, -12:].view(2, 2, 3, 24, 2, 2).permute(3, 0, 1, 4, 2, 5).reshape(1, 24, 2, 4, 6)
    audio = audio[0, -6:].view(2, 3, 32).permute(2, 0, 1)[None]
    prefix = f"out.{name}.{case}.{mode}"
    return max(error(-video, io[f"{prefix}.video"]), error(-audio, io[f"{prefix}.audio"]))


KITCHEN_FORMATS = {
    "int8": (
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True},
        {"format": "int8_tensorwise", "convrot": True},
    ),
    "int8 plain": ("TensorWiseINT8Layout", {"per_channel": True}, {"format": "int8_tensorwise"}),
    "int8 one scale": ("TensorWiseINT8Layout", {}, {"format": "int8_tensorwise"}),
    "fp8": ("TensorCoreFP8Layout", {}, {"format": "float8_e4m3fn"}),
    "fp8_e5m2": ("TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}, {"format": "float8_e5m2"}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}, {"format": "mxfp8"}),
    "w4a4": ("TensorCoreConvRotW4A4Layout", {}, {"format": "convrot_w4a4"}),
    "w4a8": ("AsymW4A8Int8Layout", {}, {"format": "asym_w4a8_int8", "params": {"group_size": 16}}),
    "w4a8 uniform": (
        "AsymW4A8Int8Layout",
        {"codebook": False, "group_size": 32},
        {"format": "asym_w4a8_int8", "group_size": 32},
    ),
    "w6a8": ("AsymW4A8Int8Layout", {"bits": 6}, {"format": "w6a8_int8"}),
}


def kitchen_tensors(weight, name):
    """A weight as comfy-kitchen quantizes it: its tensors by suffix, and the quantized tensor itself."""
    layout, options, fields = KITCHEN_FORMATS[name]
    if name == "fp8":  # ComfyUI works the scale out in FP32
        options = {"scale": weight.abs().max().float() / 448}
    packed = pytest.importorskip("comfy_kitchen.tensor").QuantizedTensor.from_float(weight, layout, **options)
    return packed.state_dict("weight") | {"comfy_quant": marker(**fields)}, packed


def is_block_weight(name):
    return name.startswith("blocks.") and name.endswith(("_proj.weight", "fc1.weight", "fc2.weight", "compress.weight"))


def write_with_kitchen(source, target, name):
    def convert(tensors):
        for key in list(filter(is_block_weight, tensors)):
            layer = key.removesuffix("weight")
            tensors |= {layer + suffix: t for suffix, t in kitchen_tensors(tensors[key], name)[0].items()}

    return edited(source, target, convert)


def decoded(video_vae, latents, frames, device="cpu", placement=(0, 0), tiles_at_once=1):
    from h3q.models import video_decoder
    from h3q.runtime.distributed import ParallelGroup
    from h3q.runtime.offload import LayerOffloader, Placement

    blocks = LayerOffloader(
        video_decoder.block_specs(video_vae), torch.empty(0, device=device).device, Placement(*placement)
    )
    return torch.cat(
        list(video_decoder.decode_video(video_vae, blocks, latents, frames, tiles_at_once, ParallelGroup()))
    )


def write_media(path, seconds=2, fps=24, layout="stereo", rate=32000, rotation=0):
    """Frames of 64x32 that brighten with time and have a red top left corner, and a 440 Hz tone."""
    import av
    import numpy as np

    with av.open(path, "w", "matroska" if path.suffix == ".mka" else None) as file:
        video = file.add_stream("libx264", rate=fps, width=64, height=32, options={"crf": "0"}) if fps else None
        audio = file.add_stream("pcm_s16le", rate=rate, layout=layout) if layout else None
        if video:
            if rotation:
                video.set_display_rotation(rotation)
            for i in range(round(seconds * fps)):
                pixels = np.full((32, 64, 3), round(100 * i / fps % 250), np.uint8)
                pixels[:8, :8] = 255, 0, 0
                file.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            file.mux(video.encode())
        if audio:
            tone = (8000 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(
                tone.repeat(audio.codec_context.channels)[None], format="s16", layout=layout
            )
            frame.sample_rate, frame.pts = rate, 0
            file.mux([*audio.encode(frame), *audio.encode()])
    return path
