"""One pass from the QKV product to 8-bit attention's inputs: norm, RoPE, rotation, quantization and V's transpose."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels.attention8 import KEY_TILE, Centres, rotation, score_scale
from h3q.kernels.encode import MIN_SCALE
from h3q.kernels.rope import NormRope
from h3q.kernels.steps import divided, pairwise_sum
from h3q.kernels.triton import rope, steps
from h3q.kernels.triton.launch import launch, unit_stride

_MIN_SCALE = tl.constexpr(MIN_SCALE)


class Inputs(NamedTuple):
    """``heads`` counts those of the whole batch. Tokens are padded to whole tiles."""

    q: Tensor  # [heads, padded queries, head_dim], INT8
    q_scale: Tensor  # [heads, padded queries], giving scores in steps of a bit
    k: Tensor  # [heads, padded keys, head_dim], INT8
    k_scale: Tensor  # [heads, tiles]
    v: Tensor  # [heads, tiles, head_dim, KEY_TILE], INT8 or FP8, with each tile's keys in `stored_order`
    v_scale: Tensor  # [heads, head_dim]
    v_offset: Tensor  # [heads, head_dim]
    keys: int


def stored_order(keys: Tensor) -> Tensor:
    """0 1 8 9 2 3 10 11 ... along the last axis: a thread's scores are then the weights that it must supply."""
    return keys.reshape(*keys.shape[:-1], -1, 2, 4, 2).transpose(-3, -2).flatten(-4)


def quantize(
    q: Tensor, k: Tensor, v: Tensor, centres: Centres, value_type: torch.dtype, turn: NormRope | None
) -> Inputs:
    batch, heads, keys, head_dim = k.shape

    def rotated(x: Tensor, weight: Tensor | None, centre: Tensor | None) -> tuple[Tensor, Tensor]:
        x, tiles = unit_stride(x), triton.cdiv(x.shape[2], KEY_TILE)
        codes = x.new_empty((batch * heads, tiles * KEY_TILE, head_dim), dtype=torch.int8)
        scale = x.new_empty((batch * heads, tiles * (KEY_TILE if centre is None else 1)), dtype=torch.float32)
        cos, sin = (half.contiguous() for half in turn.rotary) if turn else (None, None)
        launch(
            _rotate_kernel, (tiles * heads, batch), x.device,
            x, codes, scale, rotation(head_dim, x.device), centre, weight, cos, sin, turn.eps if turn else 0.0,
            x.shape[2], heads, *x.stride()[:3],
            PAIRS=0 if cos is None else cos.shape[1], FACTOR=score_scale(head_dim), DIM=head_dim, TILE=KEY_TILE,
            num_warps=16,
        )  # fmt: skip
        return codes, scale

    v, tiles = unit_stride(v), triton.cdiv(keys, KEY_TILE)
    v_codes = v.new_empty((batch * heads, tiles, head_dim, KEY_TILE), dtype=value_type)
    lost = v.new_empty((batch * heads, tiles, head_dim), dtype=torch.float32)
    launch(
        _values_kernel, (tiles * heads, batch), v.device,
        v, v_codes, lost, centres.value, centres.value_scale, keys, heads, *v.stride()[:3],
        DIM=head_dim, TILE=KEY_TILE, num_warps=8,
    )  # fmt: skip
    return Inputs(
        *rotated(q, turn.q_weight if turn else None, None),
        *rotated(k, turn.k_weight if turn else None, centres.key),
        v_codes,
        centres.value_scale.flatten(0, 1),
        centres.value.flatten(0, 1) + divided(pairwise_sum(lost, 1)[:, 0], keys),
        keys,
    )


@triton.jit
def _place(tokens: tl.tensor, heads: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's batch, head and tile, and the tile's number in the output. Neighbours share rows of the input."""
    batch, head = tl.program_id(1).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    tile = tl.program_id(0) // heads
    return batch, head, tile, (batch * heads + head) * tl.cdiv(tokens, TILE) + tile


@triton.jit(do_not_specialize=["tokens", "heads"])
def _rotate_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    PAIRS: tl.constexpr,
    FACTOR: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Keys have a centre and one scale a tile; queries have a scale a row."""
    batch, head, tile, slot = _place(tokens, heads, TILE)
    place = tl.arange(0, TILE * DIM)
    token = tl.minimum(tile * TILE + place // DIM, tokens - 1).to(tl.int64)
    head_ptr = x_ptr + batch * batch_stride + head * head_stride + token * token_stride
    if weight_ptr is not None:
        angles = (batch * tokens + token) * PAIRS
        x = rope.norm_rope(head_ptr, weight_ptr, cos_ptr + angles, sin_ptr + angles, eps, PAIRS, DIM, DIM)
    else:
        x = tl.load(head_ptr + place % DIM)
    x = tl.reshape(x, (TILE, DIM))

    row, channel = tl.arange(0, TILE), tl.arange(0, DIM)
    matrix = tl.load(matrix_ptr + channel[:, None] * DIM + channel[None, :])
    y = tl.dot(x.to(tl.bfloat16), matrix)
    if x.dtype != tl.bfloat16:  # a second product takes the bits that BF16 drops
        y = tl.dot((x.to(tl.float32) - x.to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16), matrix, y)
    if centre_ptr is not None:
        y -= tl.load(centre_ptr + (batch * heads + head) * DIM + channel)[None, :]
        scale = tl.maximum(steps.largest(steps.largest(y, 1), 0) / 127, _MIN_SCALE, propagate_nan=tl.PropagateNan.ALL)
        tl.store(scale_ptr + slot, scale)
        y *= 1 / scale
    else:
        scale = tl.maximum(steps.largest(y, 1) / 127, _MIN_SCALE, propagate_nan=tl.PropagateNan.ALL)
        tl.store(scale_ptr + slot * TILE + row, scale * FACTOR)
        y *= (1 / scale)[:, None]
    tl.store(codes_ptr + slot * TILE * DIM + row[:, None] * DIM + channel[None, :], steps.round_to_int8(y))


@triton.jit(do_not_specialize=["tokens", "heads"])
def _values_kernel(
    v_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    lost_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """``lost`` gets what rounding took from each channel's sum."""
    batch, head, tile, slot = _place(tokens, heads, TILE)
    key, channel = tl.arange(0, TILE), tl.arange(0, DIM)
    token = tile * TILE + key // 16 * 16 + key // 2 % 2 * 8 + key // 4 % 4 * 2 + key % 2
    real = (token < tokens)[:, None]
    v_ptr += batch * batch_stride + head * head_stride + token.to(tl.int64)[:, None] * token_stride + channel[None, :]
    centre = tl.load(centre_ptr + (batch * heads + head) * DIM + channel)
    scale = tl.load(scale_ptr + (batch * heads + head) * DIM + channel)
    v = tl.where(real, (tl.load(v_ptr, real).to(tl.float32) - centre[None, :]) * (1 / scale)[None, :], 0.0)
    codes = steps.round_to_int8(v) if codes_ptr.dtype.element_ty == tl.int8 else v.to(codes_ptr.dtype.element_ty)
    tl.store(lost_ptr + slot * DIM + channel, tl.sum(v - codes.to(tl.float32), 0) * scale)
    tl.store(codes_ptr + slot * TILE * DIM + channel[None, :] * TILE + key[:, None], codes)
