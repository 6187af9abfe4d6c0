"""Seeing the official shards and diffusers' folders as a native ComfyUI checkpoint. No tensor is read."""

import re
import struct
from collections.abc import Mapping
from typing import Any

from h3q.checkpoint.io.stored import Stored, bytes_of
from h3q.errors import H3QError

_DIFFUSERS_TO_NATIVE = [
    (re.compile(old), new)
    for old, new in {
        r"^proj_in\.": "video_patch_proj.",
        r"^audio_proj_in\.": "audio_patch_proj.",
        r"^context_embedder\.": "condition_proj.",
        r"^time_embedder\.linear_1\.": "time_embedder.proj_in.",
        r"^time_embedder\.linear_2\.": "time_embedder.proj_out.",
        r"^transformer_blocks\.": "blocks.",
        r"^token_refiner\.refiner_blocks\.": "token_refiner.blocks.",
        r"\.attn\.norm_([qk])\.": r".attn.\1_norm.",
        r"\.attn\.to_out\.0\.": ".attn.out_proj.",
        r"\.ff\.net\.0\.proj\.": ".mlp.fc1.",
        r"\.ff\.net\.2\.": ".mlp.fc2.",
        r"^norm_out\.norm\.": "final_layer.norm.",
        r"^norm_out\.linear\.": "final_layer.adaln_proj.linear.",
        r"^proj_out\.": "final_layer.video_out.",
        r"^audio_proj_out\.": "final_layer.audio_out.",
    }.items()
]


def native_name(name: str) -> str:
    for old, new in _DIFFUSERS_TO_NATIVE:
        name = old.sub(new, name)
    return name


def swap_halves(tensor: Stored) -> Stored:
    half = tensor.shape[0] // 2
    return Stored.stacked([tensor.rows(half, tensor.shape[0]), tensor.rows(0, half)])


def ungroup_heads(tensor: Stored, head_dim: int) -> Stored:
    """Rows grouped q, k, v for each head become all q, all k, all v."""
    starts = [start for part in range(3) for start in range(part * head_dim, tensor.shape[0], 3 * head_dim)]
    return Stored.stacked([tensor.rows(start, start + head_dim) for start in starts])


def group_heads(tensor: Stored, head_dim: int) -> Stored:
    """The reverse of ``ungroup_heads``."""
    third = tensor.shape[0] // 3
    starts = [part * third + start for start in range(0, third, head_dim) for part in range(3)]
    return Stored.stacked([tensor.rows(start, start + head_dim) for start in starts])


def as_offsets(bank: Stored, heads: int) -> Stored:
    """A bank of whole PDD heads, as FastVideo stores it, becomes ComfyUI's: the first head, then offsets from it."""

    def subtract() -> bytes:
        offsets = bank.load().float().view(heads, -1)
        offsets[1:] -= offsets[0]
        return bytes(bytes_of(offsets))

    return Stored.computed("F32", bank.shape, subtract)


def inverse_frequencies(count: int, theta: float = 10000.0) -> Stored:
    """``rope.inv_freq``, rounded at the same two points as diffusers' FP32 formula."""
    powers = struct.unpack(f"<{count}f", struct.pack(f"<{count}f", *(theta ** (i / count) for i in range(count))))
    return Stored.computed("F32", (count,), lambda: struct.pack(f"<{count}f", *(1 / power for power in powers)))


def from_diffusers(source: Mapping[str, Stored], config: Mapping[str, Any]) -> dict[str, Stored]:
    """Raises an error whose message lacks the file's name and the remedy."""
    tensors = {native_name(name): tensor for name, tensor in source.items()}
    if len(tensors) != len(source):
        raise H3QError("it holds some tensors under both their diffusers and their native names")
    for name in list(tensors):
        block = name.removesuffix(".attn.to_q.weight")
        if block != name:
            names = [f"{block}.attn.to_{part}.weight" for part in "qkv"]
            if absent := [part for part in names if part not in tensors]:
                raise H3QError(f"{absent[0]} is missing")
            parts = [tensors.pop(part) for part in names]
            if len({(part.dtype, part.shape) for part in parts}) > 1 or not parts[0].shape:
                raise H3QError(f"{block}.attn's to_q, to_k and to_v differ in dtype or shape")
            tensors[f"{block}.attn.qkv_proj.weight"] = Stored.stacked(parts)
        elif name.endswith(".mlp.fc1.weight") and tensors[name].shape and tensors[name].nbytes:
            tensors[name] = swap_halves(tensors[name])
    count, theta = config.get("rope_freq_dim", 16), config.get("rope_theta", 10000.0)
    if type(count) is not int or type(theta) not in (int, float) or not (0 < count < 1024 and 1 <= theta < 1e30):
        raise H3QError("its config.json has an impossible rope_freq_dim or rope_theta")
    tensors.setdefault("rope.inv_freq", inverse_frequencies(count, theta))
    return tensors
