"""8-bit attention: INT8 scores between rotated queries and keys, and 8-bit weights on centred values."""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.kernels.backend import backend_for
from h3q.kernels.encode import LARGEST_CODE, MIN_SCALE
from h3q.kernels.rope import NormRope, Rotary, norm_rope_
from h3q.kernels.steps import divided, pairwise_sum, spans

HEAD_SIZES = (64, 128)
KEY_TILE = 128  # keys that share a scale, and that each row's weights are scaled over

# An FP8 code is close to 8 * (log2(value) + 7), so rounding a score in eighths of a bit gives its weight's code with
# no exponential. Between powers of two FP8 is linear, 4% too high on average. A tile's best key would be spared that;
# putting it 0.45 below code 120 gives it the same excess, which then cancels in the row's sum.
STEPS_PER_BIT = 8
TOP_CODE = 119.55
# A tile's weights are scaled to its own best key, but no further than this many steps below the row's best so far.
REACH = 40.0 * STEPS_PER_BIT

_SAMPLE = 256


class Centres(NamedTuple):
    """For each head and channel, ``[batch, heads, head_dim]`` in FP32."""

    key: Tensor  # rotated
    value: Tensor
    value_scale: Tensor


def int8_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, turn: NormRope | None = None) -> Tensor:
    """Attention on ``[batch, heads, tokens, head_dim]`` into ``out``. ``turn`` is applied to Q and K on the way in."""
    backend = backend_for(q.device)
    if not backend.triton:
        if turn:
            q, k, v = _turned(q, k, v, turn)
        return out.copy_(int8_attention_torch(q, k, v))
    from h3q.kernels.triton import attention8, attention8_inputs

    value_type = torch.float8_e4m3fn if backend.hopper else torch.int8
    inputs = attention8_inputs.quantize(q, k, v, centres(k, v, value_type, turn), value_type, turn)
    if backend.hopper:
        from h3q.kernels.triton import hopper_attention8

        return hopper_attention8.attend(inputs, out)
    return attention8.attend(inputs, out)


@cache
def rotation(size: int, device: torch.device) -> Tensor:
    """Sylvester's Hadamard matrix with a fixed pseudo-random sign on each row, unscaled, in BF16."""
    signs = [(-1) ** (i * i * 2654435761 >> 15 & 1) for i in range(size)]
    rows = [[sign * (-1) ** (i & j).bit_count() for j in range(size)] for i, sign in enumerate(signs)]
    return torch.tensor(rows, dtype=torch.bfloat16, device=device)


def score_scale(head_dim: int) -> float:
    """From a product of rotated rows to steps of a bit."""
    return STEPS_PER_BIT * math.log2(math.e) / (head_dim * math.sqrt(head_dim))


def centres(k: Tensor, v: Tensor, value_type: torch.dtype, turn: NormRope | None = None) -> Centres:
    """Softmax cancels any centre of K and any centre of V is added back, so the mean of a sample of tokens will do."""
    batch, _, tokens, head_dim = k.shape
    every = slice(None, None, max(1, tokens // _SAMPLE))
    keys, values = k[:, :, every], v[:, :, every]
    if turn:
        rotary = Rotary(*(half.unflatten(0, (batch, tokens))[:, every].flatten(0, 1) for half in turn.rotary))
        keys = _turned(keys, keys, values, turn._replace(rotary=rotary))[1]
    key, value = divided(pairwise_sum(torch.stack((keys, values)).float(), 3)[:, :, :, 0], keys.shape[2])
    low, high = v.aminmax(dim=2)
    scale = divided(torch.maximum(high - value, value - low), LARGEST_CODE[value_type]).clamp_(min=MIN_SCALE)
    key = pairwise_sum(key[..., None] * rotation(head_dim, k.device), 2)[:, :, 0]
    return Centres(key.contiguous(), value.contiguous(), scale.contiguous())


def _turned(q: Tensor, k: Tensor, v: Tensor, turn: NormRope) -> tuple[Tensor, ...]:
    qkv = torch.stack([part.transpose(1, 2) for part in (q, k, v)], dim=2).contiguous()
    norm_rope_(qkv.flatten(0, 1), turn)
    return qkv.permute(2, 0, 3, 1, 4).unbind()


def int8_attention_torch(q: Tensor, k: Tensor, v: Tensor, value_type: torch.dtype = torch.int8) -> Tensor:
    """Hopper's kernel takes FP8 values; the others take INT8. A head at a time, so that groups change no bit."""
    out, found = q.new_empty(q.shape), centres(k, v, value_type)
    for b in range(len(q)):
        for h in range(q.shape[1]):
            out[b, h] = _one_head(q[b, h], k[b, h], v[b, h], Centres(*(part[b, h] for part in found)), value_type)
    return out


def _one_head(q: Tensor, k: Tensor, v: Tensor, centre: Centres, value_type: torch.dtype) -> Tensor:
    (tokens, head_dim), padding = k.shape, -len(k) % KEY_TILE
    matrix = rotation(head_dim, q.device).float()
    # Centring comes after the rotation: rounding a centred K to 16 bits would cost more than all the INT8 codes do.
    k = k.float().contiguous() @ matrix - centre.key
    q, q_scale = _codes(q.float().contiguous() @ matrix)
    # Padding repeats the last key, which leaves its tile's best score alone, and has no value and no weight.
    k, k_scale = _codes(torch.cat((k, k[-1:].expand(padding, -1))).view(-1, KEY_TILE * head_dim))
    real = F.pad(k.new_ones(tokens), (0, padding))
    centred = v.float() - centre.value
    v = centred / centre.value_scale
    v = v.round() if value_type == torch.int8 else v.to(value_type).float()
    # Rounding a 16-bit V is biased, and the bias doesn't average out over keys, so its mean is given back.
    offset = centre.value + divided(pairwise_sum(centred - v * centre.value_scale, 0), tokens)
    v = F.pad(v, (0, 0, 0, padding))

    out = torch.empty_like(q)
    for rows in spans(len(q), max(1, 2**22 // len(v))):
        scores = (q[rows] @ k.view(-1, head_dim).T).unflatten(1, (-1, KEY_TILE))
        scores *= (q_scale[rows] * score_scale(head_dim) * k_scale.T)[..., None]
        best = scores.amax(2, keepdim=True)
        level = best.maximum(best.cummax(1).values - REACH)
        if value_type == torch.int8:
            summed = torch.exp2((scores - level) / STEPS_PER_BIT) * 127
            weights = summed.round()
        else:
            codes = (scores + (TOP_CODE - level)).round_().clamp_(min=0)
            weights = summed = codes.byte().view(value_type).float()
        tile_weight = torch.exp2((level - level.amax(1, keepdim=True)) / STEPS_PER_BIT)
        out[rows] = (weights * tile_weight).flatten(1) @ v / ((summed * tile_weight).flatten(1) @ real)[:, None]
    return out * centre.value_scale + offset


def _codes(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = divided(x.abs().amax(1, keepdim=True), 127).clamp_(min=MIN_SCALE)
    return (x / scale).round_(), scale
