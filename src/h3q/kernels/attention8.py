"""8-bit attention: INT8 scores between rotated queries and keys, and 8-bit weights on centred values.

Scores are measured in *steps*, eighths of a bit. A tile's *level* is the score that gets the largest weight code.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.kernels.activations import LARGEST_CODE, MIN_SCALE
from h3q.kernels.backend import Variant, kernel_for
from h3q.kernels.elementwise import chunk_slices, divided
from h3q.kernels.tiles import Tiles, consecutive_tiles

HEAD_SIZES = (64, 128)
KEY_TILE = 128  # keys that share a scale, and that each row's weights are scaled over
MASKED_SCORE = -1e30
SCORES_PER_CHUNK = 2**22  # that a twin holds at once

# An FP8 code is close to 8 * (log2(value) + 7), so rounding a score in eighths of a bit gives its weight's code with
# no exponential. Between powers of two FP8 is linear, 4% too high on average. A tile's best key would be spared that;
# putting it 0.45 below code 120 gives it the same excess, which then cancels in the row's sum.
STEPS_PER_BIT = 8
TOP_CODE = 119.55
# A tile's weights are scaled to its own best key, but no further than this many steps below the row's best so far.
REACH = 40.0 * STEPS_PER_BIT
TOP_WEIGHT = {torch.int8: 127.0, torch.float8_e4m3fn: 256.0}  # what the best key then gets

_KERNEL_MODULES = {"hopper": "hopper_attention8", "mma": "mma_attention8", "plain": "attention8"}
_HASH_MULTIPLIER = 2654435761  # Knuth's


class Centres(NamedTuple):
    """What is subtracted from one head's keys and values. Softmax cancels the first, and the second is added back."""

    k: Tensor
    v: Tensor


class TileMask(NamedTuple):
    """Which tiles of keys each query sees."""

    visible: Tensor  # [query tiles, key tiles]
    tile_of_query: Tensor


def int8_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
    """Write attention on ``[batch, heads, tokens, head_dim]`` into ``out``, which may be ``q``, and return it."""
    variant = kernel_for("int8_attention", q.device)
    if variant is None:
        return out.copy_(int8_attention_torch(q, k, v))
    return int8_attention_kernel(q, k, v, out, variant)


def int8_attention_kernel(q: Tensor, k: Tensor, v: Tensor, out: Tensor, variant: Variant) -> Tensor:
    """Run ``int8_attention`` on one of its kernels."""
    from h3q.kernels.triton import attention8_inputs, summaries

    query_tiles = consecutive_tiles(range(q.shape[2]), KEY_TILE, q.device)
    key_tiles = consecutive_tiles(range(k.shape[2]), KEY_TILE, q.device)
    summary = summaries.summarize(k, v, key_tiles)
    inputs = attention8_inputs.quantize(q, k, v, query_tiles, key_tiles, summary, value_type_of(variant))
    launcher_of(variant)(inputs, out)
    return out


def launcher_of(variant: Variant) -> Callable[..., None]:
    """Return the function that launches a variant's loop over all the keys."""
    launcher: Callable[..., None] = import_module(f"h3q.kernels.triton.{_KERNEL_MODULES[variant]}").attend
    return launcher


def value_type_of(variant: Variant | None) -> torch.dtype:
    """Return the type of a variant's weights and values: FP8 on Hopper, and otherwise INT8."""
    return torch.float8_e4m3fn if variant == "hopper" else torch.int8


def make_tables(tokens: int, head_dim: int, device: torch.device) -> None:
    """Make now the small tensors that attention keeps between calls."""
    consecutive_tiles(range(tokens), KEY_TILE, device)
    rotation(head_dim, device)


@cache
def rotation(size: int, device: torch.device) -> Tensor:
    """Return Sylvester's Hadamard matrix with a fixed pseudo-random sign on each row, unscaled, in BF16."""
    signs = [(-1) ** (i * i * _HASH_MULTIPLIER >> 15 & 1) for i in range(size)]
    rows = [[sign * (-1) ** (i & j).bit_count() for j in range(size)] for i, sign in enumerate(signs)]
    return torch.tensor(rows, dtype=torch.bfloat16, device=device)


def score_scale(head_dim: int) -> float:
    """Return the factor that turns a product of rotated rows into a score in steps."""
    return STEPS_PER_BIT * math.log2(math.e) / (head_dim * math.sqrt(head_dim))


def int8_attention_torch(q: Tensor, k: Tensor, v: Tensor, value_type: torch.dtype = torch.int8) -> Tensor:
    """The twin of ``int8_attention``. It takes a head at a time, so that grouping heads changes no bit."""
    out = q.new_empty(q.shape)
    tiles = consecutive_tiles(range(k.shape[2]), KEY_TILE, q.device)
    for head in product(range(q.shape[0]), range(q.shape[1])):
        centres = Centres(tiles.means(k[head]).mean(0), tiles.means(v[head]).mean(0))
        out[head], _ = attend_head_torch(q[head], k[head], v[head], tiles, centres, value_type)
    return out


def attend_head_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: Tiles,
    centres: Centres,
    value_type: torch.dtype,
    mask: TileMask | None = None,
) -> tuple[Tensor, Tensor]:
    """Return one head's output, and log2 of each row's sum of weights."""
    head_dim = k.shape[1]
    real = tiles.real.flatten().float()
    matrix = rotation(head_dim, q.device).float()
    # Centring comes after the rotation: rounding a centred K to 16 bits would cost more than all the INT8 codes do.
    rotated_keys = k[tiles.rows].float() @ matrix - centres.k @ matrix
    k_codes, k_scale = _quantize_rows(rotated_keys.flatten(1))
    q_codes, q_scale = _quantize_rows(q.float().contiguous() @ matrix)
    v_codes, v_scale, v_offset = _quantize_values(v, tiles, centres.v, value_type)

    out = torch.empty_like(q_codes)
    log_mass = q_codes.new_empty(len(q))
    for rows in chunk_slices(len(q), max(1, SCORES_PER_CHUNK // len(v_codes))):
        scores = (q_codes[rows] @ k_codes.view(-1, head_dim).T).unflatten(1, tiles.rows.shape)
        scores *= (q_scale[rows] * score_scale(head_dim) * k_scale.T)[..., None]
        best = scores.amax(2, keepdim=True)
        if mask:
            visible = mask.visible[mask.tile_of_query[rows], :, None]
            scores.masked_fill_(~visible, MASKED_SCORE)
            best.masked_fill_(~visible, MASKED_SCORE)
            if value_type != torch.int8:
                best = _best_of_pairs(best, visible)
        level = best.maximum(best.cummax(1).values - REACH)
        if value_type == torch.int8:
            weights = (torch.exp2((scores - level) / STEPS_PER_BIT) * TOP_WEIGHT[value_type]).round_()
        else:
            codes = (scores + (TOP_CODE - level)).round_().clamp_(min=0)
            weights = codes.byte().view(value_type).float()
        top = level.amax(1, keepdim=True)
        weights = (weights * torch.exp2((level - top) / STEPS_PER_BIT)).flatten(1)
        mass = weights @ real
        out[rows] = weights @ v_codes / mass[:, None]
        log_mass[rows] = top.flatten() / STEPS_PER_BIT + torch.log2(mass / TOP_WEIGHT[value_type])
    return out * v_scale + v_offset, log_mass


def _best_of_pairs(best: Tensor, visible: Tensor) -> Tensor:
    """Give each tile the best score of its pair, since Hopper's kernel takes the visible tiles two at a time."""
    pair = (visible.cumsum(1) - 1).clamp_(min=0) // 2
    return torch.full_like(best, MASKED_SCORE).scatter_reduce_(1, pair, best, "amax").gather(1, pair)


def _quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return INT8 codes as floats, and each row's scale."""
    scale = divided(x.abs().amax(1, keepdim=True), LARGEST_CODE[torch.int8]).clamp_(min=MIN_SCALE)
    return (x / scale).round_(), scale


def _quantize_values(v: Tensor, tiles: Tiles, centre: Tensor, value_type: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return V's codes as floats in the tiles' order, and each channel's scale and offset."""
    centred = (v[tiles.rows.flatten()].float() - centre) * tiles.real.flatten().float()[:, None]
    scale = divided(centred.abs().amax(0), LARGEST_CODE[value_type]).clamp_(min=MIN_SCALE)
    scaled = centred / scale
    codes = scaled.round() if value_type == torch.int8 else scaled.to(value_type).float()
    # Rounding a 16-bit V is biased, and the bias doesn't average out over keys, so its mean is given back.
    offset = centre + divided((centred - codes * scale).sum(0), len(v))
    return codes, scale, offset
