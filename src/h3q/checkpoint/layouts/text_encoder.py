"""H3's Qwen3-VL under ComfyUI's names, whichever program named it: 50 layers, with no final norm or output head."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from h3q.checkpoint.io.container import Container
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts.derived import as_float, concatenated, derived

if TYPE_CHECKING:
    from torch import Tensor

LAYERS = 50
LINEARS = (*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down")))
LANGUAGE_LINEAR = re.compile(rf"model\.layers\.\d+\.({'|'.join(LINEARS)})")
VISION = "visual."

_PATCH = "visual.patch_embed.proj"
_PATCH_CHANNELS = 3
_PATCH_FRAMES = 2

# Each pattern skips whatever wraps the model, such as "text_encoders.llm.".
_WRAPPER = r"(?:\w+\.){0,8}?"
_VISION_NAME = re.compile(rf"{_WRAPPER}(?:visual\.(?:v\.)?|v\.|(?=mm\.\d))(.+)")
_LANGUAGE_NAME = re.compile(rf"{_WRAPPER}((?:embed_tokens|layers\.\d+|rotary_emb|(?<=model\.)norm)\..+)")
_LLAMA_CPP_NAME = re.compile(rf"{_WRAPPER}((?:token_embd|blk\.\d+|output_norm)\..+)")
_OUTPUT_HEAD = re.compile(rf"{_WRAPPER}lm_head\.|output\.weight$")
_UNUSED = re.compile(r"(model\.)?norm\.|.*\.inv_freq$")

_LLAMA_CPP_LANGUAGE = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_LLAMA_CPP_VISION = {
    "patch_embd": "patch_embed.proj",
    "position_embd": "pos_embed",
    "post_ln": "merger.norm",
    "blk": "blocks",
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_q": "attn.q_proj",
    "attn_k": "attn.k_proj",
    "attn_v": "attn.v_proj",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_LLAMA_CPP_DEEPSTACK = {
    "ffn_norm": "norm",
    "fc1": "linear_fc1",
    "fc2": "linear_fc2",
    "ffn_up": "linear_fc1",
    "ffn_down": "linear_fc2",
}
_VISION_STARTS = {  # llama.cpp's main merger, and stable-diffusion.cpp's patch embedding
    "mm.0.": "merger.linear_fc1.",
    "mm.2.": "merger.linear_fc2.",
    "patch_embed.proj.0.weight": "patch_embed.proj.weight",
    "patch_embed.proj.1.weight": "patch_embed.proj.weight.1",
    "patch_embed.bias": "patch_embed.proj.bias",
}


def short_name(name: str) -> str:
    """Return ComfyUI's name for a tensor that transformers, llama.cpp or stable-diffusion.cpp named."""
    if match := _VISION_NAME.fullmatch(name):
        return VISION + _vision_name(match[1])
    if match := _LANGUAGE_NAME.fullmatch(name):
        return f"model.{match[1]}"
    if match := _LLAMA_CPP_NAME.fullmatch(name):
        return f"model.{_translate(match[1], _LLAMA_CPP_LANGUAGE)}"
    return name


def is_used(name: str, vision: bool = True) -> bool:
    """Return whether H3's conditioning depends on a tensor, under any naming."""
    name = short_name(name)
    if not name.startswith(("model.", VISION)):
        return not _OUTPUT_HEAD.match(name) and name != "norm.weight"
    if _UNUSED.match(name) or _OUTPUT_HEAD.match(name):
        return False
    if layer := re.match(r"model\.layers\.(\d{1,9})\.", name):
        return int(layer[1]) < LAYERS
    return vision or not name.startswith(VISION)


def as_comfyui(container: Container) -> Container:
    """Return the tensors that H3 reads, under ComfyUI's names and in its shapes."""
    tensors: dict[str, Stored] = {}
    for name, tensor in container.tensors.items():
        if not is_used(name):
            continue
        new_name = short_name(name)
        if new_name in tensors:  # left for the inventory to refuse
            new_name = f"{name} (a second copy of {new_name})"
        tensors[new_name] = tensor
    _number_deepstack_mergers(tensors)
    _restore_patch_embedding(tensors)
    _fuse_vision_qkv(tensors)
    return replace(container, tensors=tensors)


def _translate(name: str, words: dict[str, str]) -> str:
    return ".".join(words.get(word, word) for word in name.split("."))


def _vision_name(name: str) -> str:
    for old, new in _VISION_STARTS.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return _translate(name, _LLAMA_CPP_DEEPSTACK if name.startswith("deepstack") else _LLAMA_CPP_VISION)


def _number_deepstack_mergers(tensors: dict[str, Stored]) -> None:
    """Number the mergers from 0, where llama.cpp numbers each by the vision block that feeds it."""
    pattern = re.compile(r"visual\.deepstack\.(\d{1,9})\.(.+)")
    matches = [match for match in map(pattern.fullmatch, tensors) if match]
    blocks = sorted({int(match[1]) for match in matches})
    positions = {block: position for position, block in enumerate(blocks)}
    for match in matches:
        name = f"visual.deepstack_merger_list.{positions[int(match[1])]}.{match[2]}"
        if name not in tensors:
            tensors[name] = tensors.pop(match[0])


def _restore_patch_embedding(tensors: dict[str, Stored]) -> None:
    """Give the patch embedding its five axes. GGUF has four, so writers fold two or store each frame's half apart."""
    weight = tensors.get(f"{_PATCH}.weight")
    second_half = tensors.get(f"{_PATCH}.weight.1")
    bias = tensors.get(f"{_PATCH}.bias")
    if weight is None or bias is None or not bias.count:
        return
    count = weight.count + (second_half.count if second_half else 0)
    side = math.isqrt(count // (bias.count * _PATCH_CHANNELS * _PATCH_FRAMES))
    shape = (bias.count, _PATCH_CHANNELS, _PATCH_FRAMES, side, side)
    if count != math.prod(shape):
        return

    if second_half and second_half.shape == weight.shape:
        halves = (weight, tensors.pop(f"{_PATCH}.weight.1"))
        tensors[f"{_PATCH}.weight"] = derived("F32", shape, lambda: _interleave_frames(halves, side))
        return
    is_folded = len(weight.shape) < len(shape) and weight.shape[:1] in ((bias.count,), (bias.count * _PATCH_CHANNELS,))
    if is_folded and not second_half:
        tensors[f"{_PATCH}.weight"] = replace(weight, shape=shape)


def _interleave_frames(halves: tuple[Stored, Stored], side: int) -> Tensor:
    import torch

    return torch.stack([as_float(half).load().float().view(-1, side * side) for half in halves], dim=1)


def _fuse_vision_qkv(tensors: dict[str, Stored]) -> None:
    """Stack the vision blocks' Q, K and V where a GGUF writer split them."""
    pattern = re.compile(r"(visual\.blocks\.\d+\.attn)\.q_proj\.(weight|bias)")
    for match in [match for match in map(pattern.fullmatch, tensors) if match]:
        attention, suffix = match.groups()
        names = [f"{attention}.{part}_proj.{suffix}" for part in "qkv"]
        fused = f"{attention}.qkv.{suffix}"
        if fused in tensors or not all(name in tensors for name in names):
            continue
        shapes = {tensors[name].shape for name in names}
        if len(shapes) == 1 and shapes != {()}:
            tensors[fused] = concatenated([tensors.pop(name) for name in names])
