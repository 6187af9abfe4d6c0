"""The video VAE's decoder: diffusers' tiles and blends around a transformer that runs on H3's own block.

Frames come out a temporal chunk at a time, so memory doesn't grow with the clip's length.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from h3q.checkpoint.inventory import Layer
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts import dit as dit_layout
from h3q.errors import H3QError
from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import chunk_slices
from h3q.kernels.rope import Rotary
from h3q.models.component import Component
from h3q.models.dit.block import AttentionMetadata, BlockWeights, run_block_
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.footprint import BlockFootprint
from h3q.models.layer_spec import make_layer_spec
from h3q.models.vae import PIXEL_MEAN, PIXEL_STD, denormalized
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.offload import LayerOffloader, LayerSpec

DecoderBlock = tuple[BlockWeights, Tensor]  # with its modulation: no shift or scale, and its layer scales as gates

_BLOCKS = "decoder.transformer_blocks"
_ENDS = ("post_quant_conv", "decoder")
_TILES_IN_A_LAUNCH = 14
_EXECUTION = ExecutionConfig(attn_chunk_budget=0)


def block_specs(vae: Component) -> list[LayerSpec[DecoderBlock]]:
    config, dtype = vae.model.config, vae.dtype("decoder")

    def build(linears: dict[str, Any], vectors: dict[str, Tensor]) -> DecoderBlock:
        ones, eps = vectors["norm1"].new_ones(config.decoder_attention_head_dim), config.decoder_norm_eps
        modulation = ones.new_zeros((1, 6, len(vectors["norm1"])), dtype=dtype)
        modulation[0, 2], modulation[0, 5] = vectors["scale1"], vectors["scale2"]
        norms: dict[str, Any] = {"norm1": vectors["norm1"], "norm2": vectors["norm2"], "q_norm": ones, "k_norm": ones}
        return BlockWeights(**linears, **norms, norm_eps=eps, qk_norm_eps=eps), modulation

    units = []
    for block in (f"{_BLOCKS}.{i}" for i in range(config.decoder_num_layers)):
        vectors = {f"norm{i}": vae.tensors[f"{block}.norm{i}.weight"] for i in (1, 2)}
        vectors |= {f"scale{i}": vae.tensors[f"{block}.scale{i}"] for i in (1, 2)}
        units.append(
            make_layer_spec(
                vae.path, _block_layers(vae, block), vectors, lambda key: vae.dtype(f"decoder.{key}"), build
            )
        )
    return units


def _block_layers(vae: Component, block: str) -> dict[str, Layer]:
    """In the native row orders: Q, K and V stacked, and the gate before the value."""
    q, k, v, out, fc1, fc2 = (
        vae.inventory.layers[f"{block}.{name}"]
        for name in ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2")
    )

    def by_row(layer: Layer, suffix: str) -> bool:
        return layer.tensors[suffix].shape[:1] == layer.shape[:1]

    # A stacked layer has one format, and room for only one of any scale that covers a whole weight.
    shared = [(x.format, {s: t for s, t in x.tensors.items() if not by_row(x, s)}) for x in (q, k, v)]
    in_rows = all(x.format is None or x.format.name in ("int8", "fp8") for x in (q, fc1))
    if not (in_rows and shared[0] == shared[1] == shared[2]):
        raise H3QError(f"{vae.path} quantizes {block} in a way that h3q can't reorder. Use the FP16 or INT8 VAE.")

    qkv = {s: Stored.stacked([x.tensors[s] for x in (q, k, v)]) if by_row(q, s) else t for s, t in q.tensors.items()}
    swapped = {s: dit_layout.swap_halves(t) if by_row(fc1, s) else t for s, t in fc1.tensors.items()}
    qkv_proj = replace(q, shape=(3 * q.shape[0], q.shape[1]), tensors=qkv)
    return {"qkv_proj": qkv_proj, "out_proj": out, "fc1": replace(fc1, tensors=swapped), "fc2": fc2}


def tile_count(vae: Component, height: int, width: int) -> int:
    return len(_tiles(vae.model, height, width)[0])


def work_bytes(vae: Component, height: int, width: int, tiles_at_once: int, device: torch.device) -> int:
    """Beyond the blocks' weights."""
    model, size = vae.model, vae.dtype("decoder").itemsize
    config, ratio, (tiles, _, _) = model.config, model.spatial_compression_ratio, _tiles(model, height, width)
    latent_frames, (rows, columns) = model.tokens_chunk_size + model.token_overlap, tiles[0]
    tokens = (
        latent_frames * (rows.stop - rows.start) * (columns.stop - columns.start)
        + config.decoder_num_register_tokens
        + 1
    )
    head_dim, frames = config.decoder_attention_head_dim, latent_frames * model.temporal_compression_ratio
    footprint = BlockFootprint.of(_block_layers(vae, f"{_BLOCKS}.0"), {}, head_dim, vae.dtype("decoder"), device)
    streams = tiles_at_once * tokens * config.decoder_num_attention_heads * head_dim * 4
    layers = streams + footprint.peak(tokens, _EXECUTION, min(tiles_at_once, _TILES_IN_A_LAUNCH))
    decoded = len(tiles) * frames * 3 * (rows.stop - rows.start) * (columns.stop - columns.start) * ratio**2 * size
    stitched = frames * 3 * height * width * size
    return int(vae.unit(*_ENDS, without=_BLOCKS).nbytes + stitched // 3 + decoded + max(layers, 2 * stitched))


def _tiles(model: Any, height: int, width: int) -> tuple[list[tuple[slice, slice]], list[int], list[int]]:
    """Each tile's latent rows and columns, and the overlaps in pixels. The size is fixed: it changes the output."""
    ratio, sides, overlaps = model.spatial_compression_ratio, [], []
    for length in (height, width):
        starts, lengths, overlap = model._split_tiles(
            length, model.tile_sample_min_height, model.tile_sample_min_overlap_height
        )
        sides.append(
            [slice(start // ratio, (start + size) // ratio) for start, size in zip(starts, lengths, strict=True)]
        )
        overlaps.append(overlap)
    return list(product(*sides)), overlaps[0], overlaps[1]  # type: ignore[arg-type]


@torch.no_grad()
def decode_video(
    vae: Component,
    blocks: LayerOffloader[DecoderBlock],
    latents: Tensor,
    frames: int,
    tiles_at_once: int,
    ranks: ParallelGroup,
    on_block: Callable[[], None] = lambda: None,
) -> Iterator[Tensor]:
    """Runs of ``[frames, height, width, 3]`` bytes on the CPU. Each rank decodes its share of every run's tiles."""
    with vae.loaded(blocks.device, *_ENDS, without=_BLOCKS) as model:
        step, length = model.tokens_chunk_size, model.tokens_chunk_size + model.token_overlap
        lead, kept = model.frame_pre_padding, step * model.temporal_compression_ratio
        if latents.shape[2] < length:  # too short for one chunk: repeat the last latent, as ComfyUI does
            latents = torch.cat((latents, latents[:, :, -1:].expand(-1, -1, step, -1, -1)), dim=2)
        tail = None
        for start in range(0, latents.shape[2] - length + 1, step):
            z = denormalized(latents[:, :, start : start + length].to(blocks.device), model)
            clip = _decode_chunk(model, blocks, z.to(vae.dtype("post_quant_conv")), tiles_at_once, ranks, on_block)
            head = (
                clip[:, :, lead:kept]
                if tail is None
                else model._blend(tail, clip[:, :, lead:kept], model.frame_overlap, -3)
            )
            pixels, tail = _pixels(vae, head[:, :, :frames]), clip[:, :, kept + lead :].clone()
            del clip, head
            frames -= len(pixels)
            yield pixels
        if frames and tail is not None:
            yield _pixels(vae, tail[:, :, :frames])


def _decode_chunk(
    model: Any,
    blocks: LayerOffloader[DecoderBlock],
    z: Tensor,
    tiles_at_once: int,
    ranks: ParallelGroup,
    on_block: Callable[[], None],
) -> Tensor:
    ratio = model.spatial_compression_ratio
    tiles, row_overlaps, column_overlaps = _tiles(model, z.shape[-2] * ratio, z.shape[-1] * ratio)
    shares, (height, width) = ranks.partition(len(tiles)), (ratio * (side.stop - side.start) for side in tiles[0])
    decoded = z.new_empty((len(tiles), 1, 3, z.shape[2] * model.temporal_compression_ratio, height, width))
    own, results = tiles[shares[ranks.rank]], decoded[shares[ranks.rank]]
    for part in chunk_slices(len(own), tiles_at_once):
        group = [model.post_quant_conv(z[..., rows, columns]) for rows, columns in own[part]]
        _decode_tiles_(results[part], model.decoder, blocks, group, on_block)
    ranks.fill_(decoded, shares)
    across = len(column_overlaps) + 1
    grid = [list(decoded[first : first + across]) for first in range(0, len(decoded), across)]
    clip: Tensor = model._stitch_tiles(grid, row_overlaps, column_overlaps)
    return clip


def _decode_tiles_(
    out: Tensor, decoder: Any, blocks: LayerOffloader[DecoderBlock], tiles: list[Tensor], on_block: Callable[[], None]
) -> None:
    """Tiles share each block's arrival. Nothing that mixes rows sees more than one, so their number changes no bit."""
    grid, device, dtype = tiles[0].shape[2:], blocks.device, tiles[0].dtype
    patches, extra = grid.numel(), decoder.num_register_tokens + 1
    x = torch.zeros((len(tiles), patches + extra, decoder.register_tokens.shape[-1]), device=device)
    x[:, patches:-1] = decoder.register_tokens
    for stream, tile in zip(x, tiles, strict=True):
        stream[:patches] = decoder.proj_in(tile[0].flatten(1).T)
    axes = (2 * torch.arange(0.5, size, device=device) / size - 1 for size in grid)
    positions = torch.nn.functional.pad(torch.cartesian_prod(*axes), (0, 0, 0, extra))
    # The twins' float products are the same only for the same shapes.
    launch = min(len(tiles), _TILES_IN_A_LAUNCH if backend_for(device).triton else 1)
    rotary = [half[0, :, 0].chunk(2, dim=1)[0].repeat(launch, 1) for half in decoder.rope(positions[None])]
    index = torch.zeros(len(rotary[0]), dtype=torch.int32, device=device)
    for weights, modulation in blocks:
        on_block()
        for part in x.split(launch):
            rows = part.flatten(0, 1)
            layout = AttentionMetadata(Rotary(*(half[: len(rows)] for half in rotary)), len(part))
            run_block_(rows, weights, modulation, index[: len(rows)], layout, _EXECUTION)
    shape = (*grid, decoder.out_channels, decoder.patch_size_t, decoder.patch_size, decoder.patch_size)
    for tile, stream in zip(out, x, strict=True):
        pixels = decoder.proj_out(decoder.norm_out(stream[:patches]).to(dtype)).view(shape).permute(3, 0, 4, 1, 5, 2, 6)
        tile.view(pixels.shape).copy_(pixels)


def _pixels(vae: Component, video: Tensor) -> Tensor:
    video = vae.finite(video)[0].permute(1, 2, 3, 0)
    mean, std = (torch.tensor(values, device=video.device) for values in (PIXEL_MEAN, PIXEL_STD))
    pixels = torch.empty(video.shape, dtype=torch.uint8, device=video.device)
    for target, frame in zip(pixels, video, strict=True):
        target.copy_((frame * std).add_(mean).clamp_(0, 1).mul_(255).round_())
    return torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=pixels.is_cuda).copy_(pixels)
