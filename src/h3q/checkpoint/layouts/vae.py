"""Seeing ComfyUI's two VAE files under diffusers' names and row orders."""

import re
from collections.abc import Mapping
from functools import partial

from h3q.checkpoint.io.stored import Stored, bytes_of
from h3q.checkpoint.layouts import dit as dit_layout

STATISTICS = ("latents_mean", "latents_std")  # tensors in ComfyUI's files, and config entries in diffusers

_VIDEO_NAMES = [
    (re.compile(old), new)
    for old, new in {
        r"^encoder\.down\.(\d+)\.block\.": r"encoder.down_blocks.\1.resnets.",
        r"^encoder\.down\.(\d+)\.downsample\.": r"encoder.down_blocks.\1.downsamplers.0.",
        r"\.nin_shortcut\.": ".conv_shortcut.",
        r"^decoder\.x_embedder\.": "decoder.proj_in.",
        r"\.attn\.to_out\.": ".attn.to_out.0.",
        r"\.ff\.w1\.": ".ff.net.0.proj.",
        r"\.ff\.w2\.": ".ff.net.2.",
    }.items()
]


def is_comfyui_video(tensors: Mapping[str, Stored]) -> bool:
    return "decoder.x_embedder.weight" in tensors


def video_name(name: str) -> str:
    for old, new in _VIDEO_NAMES:
        name = old.sub(new, name)
    return name


def video_from_comfyui(source: Mapping[str, Stored], head_dim: int) -> dict[str, Stored]:
    """Whatever has a row for each output, such as a bias or an INT8 scale, is reordered with its weight."""
    tensors = {}
    for old, tensor in source.items():
        name, weight = video_name(old), source.get(f"{old.rpartition('.')[0]}.weight")
        by_row = weight is not None and bool(tensor.count) and weight.shape[:1] == tensor.shape[:1] != ()
        by_row = by_row and not name.endswith("comfy_quant")
        if ".attn.to_qkv." in name:
            third = tensor.shape[0] // 3 if by_row and tensor.shape[0] % (3 * head_dim) == 0 else 0
            stacked = dit_layout.ungroup_heads(tensor, head_dim) if third else tensor
            for i, part in enumerate("qkv"):
                tensors[name.replace("to_qkv", f"to_{part}")] = (
                    stacked.rows(i * third, (i + 1) * third) if third else tensor
                )
        elif name != "decoder.mask_token":  # used only in training
            tensors[name] = dit_layout.swap_halves(tensor) if ".ff.net.0." in name and by_row else tensor
    return tensors


def with_weight_norm(source: Mapping[str, Stored], wanted: Mapping[str, object]) -> dict[str, Stored]:
    """Where the model wants a direction and a length but the file has their product, as the audio VAE's does."""
    tensors = dict(source)
    for name in wanted:
        if (
            name.endswith(".weight_v")
            and name not in tensors
            and len(tensors.get(name[:-2], Stored("U8", ())).shape) == 3
        ):
            weight = tensors[name] = tensors.pop(name[:-2])
            tensors[f"{name[:-2]}_g"] = Stored.computed("F32", (weight.shape[0], 1, 1), partial(_lengths, weight))
    return tensors


def _lengths(weight: Stored) -> bytes:
    return bytes(bytes_of(weight.load().float().flatten(1).norm(dim=1)))
