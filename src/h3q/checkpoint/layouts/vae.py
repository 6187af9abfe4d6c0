"""The two VAEs under diffusers' names, where a file has MiniMax's and ComfyUI's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from h3q.checkpoint.io.stored import Stored, bytes_of
from h3q.checkpoint.layouts.derived import as_float
from h3q.formats.layout import Shape

STATISTICS = ("latents_mean", "latents_std")  # tensors in ComfyUI's files, and config entries elsewhere
TRAINING_ONLY = "decoder.mask_token"
BLOCKS = "decoder.transformer_blocks"

_VIDEO_NAMES = {
    r"^encoder\.down\.(\d+)\.block\.": r"encoder.down_blocks.\1.resnets.",
    r"^encoder\.down\.(\d+)\.downsample\.": r"encoder.down_blocks.\1.downsamplers.0.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"^decoder\.x_embedder\.": "decoder.proj_in.",
    r"\.attn\.to_out\.(?!0\.)": ".attn.to_out.0.",
    r"\.ff\.w1\.": ".ff.net.0.proj.",
    r"\.ff\.w2\.": ".ff.net.2.",
}
_AUDIO_NAMES = {  # PyTorch's newer spelling of weight norm
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
}


def is_native_video(names: Collection[str]) -> bool:
    """Return whether a video VAE is in MiniMax's layout: Q, K and V grouped by head, and the gate before the value."""
    return any(".ff.w1." in name for name in names)


def decoder_depth(names: Collection[str]) -> int:
    """Return how many blocks a video VAE's decoder has."""
    pattern = re.compile(rf"{re.escape(BLOCKS)}\.(\d{{1,2}})\.scale[12]")
    return max((int(match[1]) + 1 for match in map(pattern.fullmatch, names) if match), default=0)


def video_name(name: str) -> str:
    """Return diffusers' name for a video VAE's tensor. A fused ``to_qkv`` keeps its name."""
    for old, new in _VIDEO_NAMES.items():
        name = re.sub(old, new, name)
    return name


def audio_name(name: str) -> str:
    """Return diffusers' name for an audio VAE's tensor."""
    for old, new in _AUDIO_NAMES.items():
        name = name.replace(old, new)
    return name


def with_weight_norm(source: Mapping[str, Stored], wanted: Mapping[str, Shape]) -> dict[str, Stored]:
    """Split each weight into the direction and length that the model wants, where the file has their product."""
    tensors = dict(source)
    for name, shape in wanted.items():
        folded = name.removesuffix("_v")
        if not name.endswith(".weight_v") or name in tensors or folded not in tensors:
            continue
        weight = as_float(tensors[folded])
        if (1, *weight.shape) == shape:  # GGUF drops a leading axis of length 1
            weight = replace(weight, shape=shape)
        if len(weight.shape) == 3:
            del tensors[folded]
            tensors[name] = weight
            tensors[f"{folded}_g"] = Stored.computed("F32", (weight.shape[0], 1, 1), partial(_row_lengths, weight))
    return tensors


def _row_lengths(weight: Stored) -> bytes:
    return bytes(bytes_of(weight.load().float().flatten(1).norm(dim=1)))
