"""The same block, on the same weights, as comfy-kitchen and diffusers run it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3q.bench.workload import Workload
from h3q.kernels.backend import backend_for
from h3q.kernels.exact_attention import exact_attention
from h3q.models.dit.block import BlockWeights
from h3q.models.linear import Linear

_LONGEST_ON_A_CPU = 2048  # tokens, for kitchen's slow reference of sparse attention


def kitchen() -> Any:
    """Return the comfy-kitchen module, or None if it isn't installed."""
    return import_module("comfy_kitchen") if find_spec("comfy_kitchen") else None


def kitchen_attention(work: Workload) -> Callable[..., Tensor] | None:
    """Return kitchen's INT8 attention, or None where it has no kernel."""
    usable = kitchen() and backend_for(work.device).triton and hasattr(kitchen(), "int8_attention")
    return kitchen().int8_attention if usable else None


def kitchen_sparse(work: Workload, **options: Any) -> Callable[..., Tensor] | None:
    """Return kitchen's ``sol_attn``, taking ``[batch, heads, tokens, head_dim]`` like the others."""
    is_practical = backend_for(work.device).triton or work.tokens <= _LONGEST_ON_A_CPU
    if not (hasattr(kitchen(), "sol_attn") and is_practical):
        return None
    return lambda *qkv: kitchen().sol_attn(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)


def kitchen_linear(layer: Linear) -> Callable[..., Tensor]:
    """Return the calls that ComfyUI makes for a layer in one of the formats that h3q writes."""
    ck = kitchen()
    fmt = layer.format
    tensors = layer.tensors
    assert fmt is not None
    if fmt.name == "int8":
        return partial(ck.int8_linear, **tensors, convrot=True, convrot_groupsize=fmt.rotation)
    if fmt.name == "w4a8":
        scales = {
            "s_rel": tensors["weight_s_rel"],
            "s_channel": tensors["weight_s_channel"],
            "codebook": tensors["weight_codebook"],
        }
        return partial(ck.w4a8_int8_linear, qdata=tensors["weight"], **scales, convrot_groupsize=fmt.rotation)

    api = import_module("comfy_kitchen.tensor")
    if fmt.name == "fp8":
        layout = "TensorCoreFP8Layout"
        scales = {"scale": tensors["weight_scale"]}
    else:
        layout = "TensorCoreNVFP4Layout"
        scales = {"scale": tensors["weight_scale_2"], "block_scale": tensors["weight_scale"]}
    params = getattr(api, layout).Params(**scales, orig_dtype=torch.bfloat16, orig_shape=layer.shape)
    weight = api.QuantizedTensor(tensors["weight"].data, layout, params)
    device = tensors["weight"].device
    needs = (8, 9) if fmt.name == "fp8" else (10, 0)
    in_hardware = device.type == "cuda" and torch.cuda.get_device_capability(device) >= needs
    input_scale = {"scale": torch.ones((), device=device)} if fmt.name == "fp8" else {}

    def run(x: Tensor, input_act: str | None = None) -> Tensor:
        if input_act:
            gate, value = x.chunk(2, dim=-1)
            x = F.silu(gate).mul_(value)
        if fmt.full_precision or not in_hardware:
            return F.linear(x, weight.dequantize())
        return F.linear(api.QuantizedTensor.from_float(x, layout, **input_scale), weight)

    return run


def kitchen_block(
    work: Workload, w: BlockWeights, attention: Callable[..., Tensor] = exact_attention
) -> Callable[[Tensor], Tensor]:
    """Return ComfyUI's block as kitchen's operations, by default with h3q's exact attention. It works in place."""
    qkv_proj, out_proj, fc1, fc2 = (kitchen_linear(layer) for layer in (w.qkv_proj, w.out_proj, w.fc1, w.fc2))
    shift1, scale1, gate1, shift2, scale2, gate2 = work.modulation().unbind(1)
    cos, sin = work.layout().rotary
    rotations = torch.stack((cos, -sin, sin, cos), dim=-1).view(1, work.tokens, 1, -1, 2, 2).bfloat16()
    norm_rope_ = kitchen().rms_rope_split_half_

    def normed(x: Tensor, weight: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        h = F.rms_norm(x, weight.shape, weight, w.norm_eps)
        for rows, tag in work.segments:
            h[rows].mul_(1 + scale[tag]).add_(shift[tag])
        return h

    def add_gated(x: Tensor, y: Tensor, gate: Tensor) -> None:
        for rows, tag in work.segments:
            x[rows].addcmul_(y[rows], gate[tag])

    def attend(h: Tensor) -> Tensor:
        q, k, v = qkv_proj(h).view(1, len(h), 3, -1, len(w.q_norm)).unbind(2)
        norm_rope_(q, k, rotations, w.q_norm, w.k_norm, epsilon=w.qk_norm_eps, rot_dim=2 * cos.shape[1])
        out = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return out_proj(out.transpose(1, 2).reshape(len(h), -1))

    def run(x: Tensor) -> Tensor:
        add_gated(x, attend(normed(x, w.norm1, shift1, scale1)), gate1)
        add_gated(x, fc2(fc1(normed(x, w.norm2, shift2, scale2)), input_act="swiglu"), gate2)
        return x

    return run


def diffusers_block(work: Workload, w: BlockWeights) -> Callable[[Tensor], Tensor]:
    """Return diffusers' BF16 block, handed its modulation ready-made as the others are."""
    from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock

    arch = work.architecture
    sizes = arch.hidden_size, arch.num_attention_heads, arch.attention_head_dim, arch.ffn_hidden_size
    with torch.device("meta"):
        block = MiniMaxH3TransformerBlock(*sizes, arch.time_embed_dim, w.norm_eps, w.qk_norm_eps)
    block.adaln_proj = nn.Identity()
    gate, value = w.fc1.tensors["weight"].chunk(2)
    weights = {
        **dict(zip(("attn.to_q", "attn.to_k", "attn.to_v"), w.qkv_proj.tensors["weight"].chunk(3), strict=True)),
        "norm1": w.norm1,
        "attn.norm_q": w.q_norm,
        "attn.norm_k": w.k_norm,
        "attn.to_out.0": w.out_proj.tensors["weight"],
        "norm2": w.norm2,
        "ff.net.0.proj": torch.cat((value, gate)),
        "ff.net.2": w.fc2.tensors["weight"],
    }
    block.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()}, assign=True)
    modulation = work.modulation().unbind(1)
    tags = work.tags()
    rotary = tuple(half.repeat(1, 2) for half in work.layout().rotary)
    return lambda x: block(x[None], modulation, tags, rotary)[0]
