"""8-bit attention: INT8 scores between rotated queries and keys, and 8-bit weights on centred values."""

import math
from collections.abc import Callable
from functools import cache
from itertools import product

import torch
from torch import Tensor

from h3q.kernels.activations import LARGEST_CODE, MIN_SCALE
from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import chunk_slices, divided
from h3q.kernels.tiles import Tiles, runs

HEAD_SIZES = (64, 128)
KEY_TILE = 128  # keys that share a scale, and that each row's weights are scaled over

# An FP8 code is close to 8 * (log2(value) + 7), so rounding a score in eighths of a bit gives its weight's code with
# no exponential. Between powers of two FP8 is linear, 4% too high on average. A tile's best key would be spared that;
# putting it 0.45 below code 120 gives it the same excess, which then cancels in the row's sum.
STEPS_PER_BIT = 8
TOP_CODE = 119.55
# A tile's weights are scaled to its own best key, but no further than this many steps below the row's best so far.
REACH = 40.0 * STEPS_PER_BIT
TOP_WEIGHT = {torch.int8: 127.0, torch.float8_e4m3fn: 256.0}  # what the best key then gets


def int8_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
    """Attention on ``[batch, heads, tokens, head_dim]`` into ``out``, which may be ``q``."""
    if not backend_for(q.device).triton:
        return out.copy_(int8_attention_torch(q, k, v))
    from h3q.kernels.triton import attention8_inputs, summaries

    attend, value_type = kernel_for(q.device)
    queries, keys = (runs(range(x.shape[2]), KEY_TILE, q.device) for x in (q, k))
    attend(attention8_inputs.quantize(q, k, v, queries, keys, summaries.summarize(k, v, keys), value_type), out)
    return out


def make_tables(tokens: int, head_dim: int, device: torch.device) -> None:
    """Make now the small tensors that attention keeps between calls."""
    runs(range(tokens), KEY_TILE, device)
    rotation(head_dim, device)


def kernel_for(device: torch.device) -> tuple[Callable[..., None], torch.dtype]:
    """Hopper's kernel takes FP8 values; the others take INT8."""
    if backend_for(device).hopper:
        from h3q.kernels.triton import hopper_attention8

        return hopper_attention8.attend, torch.float8_e4m3fn
    from h3q.kernels.triton import attention8

    return attention8.attend, torch.int8


@cache
def rotation(size: int, device: torch.device) -> Tensor:
    """Sylvester's Hadamard matrix with a fixed pseudo-random sign on each row, unscaled, in BF16."""
    signs = [(-1) ** (i * i * 2654435761 >> 15 & 1) for i in range(size)]
    rows = [[sign * (-1) ** (i & j).bit_count() for j in range(size)] for i, sign in enumerate(signs)]
    return torch.tensor(rows, dtype=torch.bfloat16, device=device)


def score_scale(head_dim: int) -> float:
    """From a product of rotated rows to steps of a bit."""
    return STEPS_PER_BIT * math.log2(math.e) / (head_dim * math.sqrt(head_dim))


def int8_attention_torch(q: Tensor, k: Tensor, v: Tensor, value_type: torch.dtype = torch.int8) -> Tensor:
    """A head at a time, so that groups change no bit."""
    out, tiles = q.new_empty(q.shape), runs(range(k.shape[2]), KEY_TILE, q.device)
    for head in product(*map(range, q.shape[:2])):
        centres = tiles.means(k[head]).mean(0), tiles.means(v[head]).mean(0)
        out[head] = attend_head_torch(q[head], k[head], v[head], tiles, centres, value_type)[0]
    return out


def attend_head_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: Tiles,
    centres: tuple[Tensor, Tensor],
    value_type: torch.dtype,
    mask: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and log2 of each row's sum of weights. Softmax cancels K's centre, and V's is added back.

    ``mask`` is a table of the tiles that queries see, and each query's row of it.
    """
    (tokens, head_dim), real = k.shape, tiles.real.flatten().float()
    matrix = rotation(head_dim, q.device).float()
    # Centring comes after the rotation: rounding a centred K to 16 bits would cost more than all the INT8 codes do.
    k, k_scale = _codes((k[tiles.rows].float() @ matrix - centres[0] @ matrix).flatten(1))
    q, q_scale = _codes(q.float().contiguous() @ matrix)
    centred = (v[tiles.rows.flatten()].float() - centres[1]) * real[:, None]
    v_scale = divided(centred.abs().amax(0), LARGEST_CODE[value_type]).clamp_(min=MIN_SCALE)
    v = (centred / v_scale).round() if value_type == torch.int8 else (centred / v_scale).to(value_type).float()
    # Rounding a 16-bit V is biased, and the bias doesn't average out over keys, so its mean is given back.
    offset = centres[1] + divided((centred - v * v_scale).sum(0), tokens)

    out, log_mass = torch.empty_like(q), q.new_empty(len(q))
    for rows in chunk_slices(len(q), max(1, 2**22 // len(v))):
        scores = (q[rows] @ k.view(-1, head_dim).T).unflatten(1, tiles.rows.shape)
        scores *= (q_scale[rows] * score_scale(head_dim) * k_scale.T)[..., None]
        if mask:
            scores.masked_fill_(~mask[0][mask[1][rows], :, None], -1e30)
        best = scores.amax(2, keepdim=True)
        level = best.maximum(best.cummax(1).values - REACH)
        if value_type == torch.int8:
            summed = torch.exp2((scores - level) / STEPS_PER_BIT) * 127
            weights = summed.round()
        else:
            codes = (scores + (TOP_CODE - level)).round_().clamp_(min=0)
            weights = summed = codes.byte().view(value_type).float()
        top = level.amax(1, keepdim=True)
        tile_weight = torch.exp2((level - top) / STEPS_PER_BIT)
        mass = (summed * tile_weight).flatten(1) @ real
        out[rows] = (weights * tile_weight).flatten(1) @ v / mass[:, None]
        log_mass[rows] = top.flatten() / STEPS_PER_BIT + torch.log2(mass / TOP_WEIGHT[value_type])
    return out * v_scale + offset, log_mass


def _codes(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = divided(x.abs().amax(1, keepdim=True), 127).clamp_(min=MIN_SCALE)
    return (x / scale).round_(), scale
