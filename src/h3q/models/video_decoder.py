"""The video VAE's decoder: diffusers' tiles and blends around a transformer that runs on H3's own block.

Frames come out a temporal chunk at a time, so memory doesn't grow with the clip's length.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.checkpoint.inventory import Layer
from h3q.checkpoint.layouts.component_rows import stack_layers, swap_halves
from h3q.checkpoint.layouts.vae import BLOCKS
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

_AROUND_BLOCKS = ("post_quant_conv", "decoder")  # without the blocks, these stay on the device while it decodes
_TILES_PER_LAUNCH = 14
_EXECUTION = ExecutionConfig(attn_chunk_budget=0)
_MODULATION_VECTORS = 6  # a shift, a scale and a gate for attention, and then for the MLP
_ATTENTION_GATE = 2
_MLP_GATE = 5
_RGB = 3
_FP32_BYTES = 4


class _Tiling(NamedTuple):
    """How a frame is cut into tiles. Their size is fixed, since it changes the output."""

    tiles: list[tuple[slice, slice]]  # each one's latent rows and columns, row by row
    row_overlaps: list[int]  # in pixels
    column_overlaps: list[int]

    @property
    def latent_size(self) -> tuple[int, int]:
        """A tile's height and width, in latents."""
        rows, columns = self.tiles[0]
        return rows.stop - rows.start, columns.stop - columns.start


def block_specs(vae: Component) -> list[LayerSpec[DecoderBlock]]:
    """Return the spec of each of the decoder's blocks, for an offloader."""
    config = vae.model.config
    eps = config.decoder_norm_eps

    def build(linears: dict[str, Any], vectors: dict[str, Tensor]) -> DecoderBlock:
        norm1 = vectors["norm1"]
        modulation = norm1.new_zeros((1, _MODULATION_VECTORS, len(norm1)), dtype=vae.dtype("decoder"))
        modulation[0, _ATTENTION_GATE] = vectors["scale1"]
        modulation[0, _MLP_GATE] = vectors["scale2"]
        ones = norm1.new_ones(config.decoder_attention_head_dim)  # its Q and K norms have no weights
        norms: dict[str, Any] = {"norm1": norm1, "norm2": vectors["norm2"], "q_norm": ones, "k_norm": ones}
        return BlockWeights(**linears, **norms, norm_eps=eps, qk_norm_eps=eps), modulation

    def dtype(key: str) -> torch.dtype:
        return vae.dtype(f"decoder.{key}")

    specs = []
    for index in range(config.decoder_num_layers):
        block = f"{BLOCKS}.{index}"
        vectors = {name: vae.tensors[f"{block}.{name}.weight"] for name in ("norm1", "norm2")}
        vectors |= {name: vae.tensors[f"{block}.{name}"] for name in ("scale1", "scale2")}
        specs.append(make_layer_spec(vae.path, _block_layers(vae, block), vectors, dtype, build))
    return specs


def _block_layers(vae: Component, block: str) -> dict[str, Layer]:
    """Return a block's linears as H3's block takes them: Q, K and V stacked, and the gate before the value."""
    layers = vae.inventory.layers
    return {
        "qkv_proj": stack_layers([layers[f"{block}.attn.to_{part}"] for part in "qkv"]),
        "out_proj": layers[f"{block}.attn.to_out.0"],
        "fc1": swap_halves(layers[f"{block}.ff.net.0.proj"]),
        "fc2": layers[f"{block}.ff.net.2"],
    }


def tile_count(vae: Component, height: int, width: int) -> int:
    """Return how many tiles a frame of this many pixels is decoded in."""
    return len(_tiling(vae.model, height, width).tiles)


def work_bytes(vae: Component, height: int, width: int, tiles_at_once: int, device: torch.device) -> int:
    """Return the device memory that decoding takes, beyond the blocks' weights."""
    model = vae.model
    config = model.config
    dtype = vae.dtype("decoder")
    tiling = _tiling(model, height, width)
    tile_height, tile_width = tiling.latent_size
    latent_frames = model.tokens_chunk_size + model.token_overlap
    frames = latent_frames * model.temporal_compression_ratio

    tokens = latent_frames * tile_height * tile_width + config.decoder_num_register_tokens + 1
    head_dim = config.decoder_attention_head_dim
    footprint = BlockFootprint.of(_block_layers(vae, f"{BLOCKS}.0"), {}, head_dim, dtype, device)
    residual_streams = tiles_at_once * tokens * config.decoder_num_attention_heads * head_dim * _FP32_BYTES
    running_blocks = residual_streams + footprint.peak(tokens, _EXECUTION, min(tiles_at_once, _TILES_PER_LAUNCH))

    tile_pixels = tile_height * tile_width * model.spatial_compression_ratio**2
    decoded_tiles = len(tiling.tiles) * frames * _RGB * tile_pixels * dtype.itemsize
    stitched_chunk = frames * _RGB * height * width * dtype.itemsize
    kept_overlap = stitched_chunk // 3
    weights = vae.layer_spec(*_AROUND_BLOCKS, without=BLOCKS).nbytes
    return int(weights + kept_overlap + decoded_tiles + max(running_blocks, 2 * stitched_chunk))


def _tiling(model: Any, height: int, width: int) -> _Tiling:
    ratio = model.spatial_compression_ratio

    def split(pixels: int) -> tuple[list[slice], list[int]]:
        starts, lengths, overlaps = model._split_tiles(
            pixels, model.tile_sample_min_height, model.tile_sample_min_overlap_height
        )
        spans = zip(starts, lengths, strict=True)
        return [slice(start // ratio, (start + length) // ratio) for start, length in spans], overlaps

    rows, row_overlaps = split(height)
    columns, column_overlaps = split(width)
    return _Tiling(list(product(rows, columns)), row_overlaps, column_overlaps)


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
    """Decode normalized latents, yielding chunks of ``[frames, height, width, 3]`` bytes on the CPU.

    Each rank decodes its share of every chunk's tiles. ``on_block`` is called before each block, and may raise to
    cancel.
    """
    with vae.loaded(blocks.device, *_AROUND_BLOCKS, without=BLOCKS) as model:
        decoder = _ChunkDecoder(model, blocks, tiles_at_once, ranks, on_block)
        stride = model.tokens_chunk_size
        length = stride + model.token_overlap
        padding = model.frame_pre_padding
        stride_frames = stride * model.temporal_compression_ratio
        if latents.shape[2] < length:  # too short for one chunk: repeat the last latent, as ComfyUI does
            latents = torch.cat((latents, latents[:, :, -1:].expand(-1, -1, stride, -1, -1)), dim=2)

        frames_left = frames
        tail = None  # the frames of the last chunk that overlap the next
        for start in range(0, latents.shape[2] - length + 1, stride):
            chunk_latents = denormalized(latents[:, :, start : start + length].to(blocks.device), model)
            chunk = decoder.decode(chunk_latents.to(vae.dtype("post_quant_conv")))
            head = chunk[:, :, padding:stride_frames]
            if tail is not None:
                head = model._blend(tail, head, model.frame_overlap, -3)
            pixels = _to_pixels(vae, head[:, :, :frames_left])
            tail = chunk[:, :, stride_frames + padding :].clone()
            del chunk, head
            frames_left -= len(pixels)
            yield pixels
        if frames_left and tail is not None:
            yield _to_pixels(vae, tail[:, :, :frames_left])


@dataclass(frozen=True)
class _ChunkDecoder:
    """What decoding one temporal chunk takes."""

    model: Any
    blocks: LayerOffloader[DecoderBlock]
    tiles_at_once: int
    ranks: ParallelGroup
    on_block: Callable[[], None]

    def decode(self, latents: Tensor) -> Tensor:
        """Decode a chunk's tiles and stitch them into ``[1, 3, frames, height, width]``."""
        model = self.model
        ratio = model.spatial_compression_ratio
        tiling = _tiling(model, latents.shape[-2] * ratio, latents.shape[-1] * ratio)
        tile_height, tile_width = tiling.latent_size
        frames = latents.shape[2] * model.temporal_compression_ratio
        decoded = latents.new_empty((len(tiling.tiles), 1, _RGB, frames, tile_height * ratio, tile_width * ratio))

        shares = self.ranks.partition(len(tiling.tiles))
        own_tiles = tiling.tiles[shares[self.ranks.rank]]
        own_results = decoded[shares[self.ranks.rank]]
        for batch in chunk_slices(len(own_tiles), self.tiles_at_once):
            tiles = [model.post_quant_conv(latents[..., rows, columns]) for rows, columns in own_tiles[batch]]
            self._decode_tiles_(own_results[batch], tiles)
        self.ranks.share_rows_(decoded, shares)

        tiles_across = len(tiling.column_overlaps) + 1
        grid = [list(row) for row in decoded.split(tiles_across)]
        stitched: Tensor = model._stitch_tiles(grid, tiling.row_overlaps, tiling.column_overlaps)
        return stitched

    def _decode_tiles_(self, out: Tensor, tiles: list[Tensor]) -> None:
        """Decode a batch of tiles into ``out``.

        They share each block's arrival on the device. Nothing that mixes rows sees more than one tile, so their number
        changes no bit.
        """
        decoder = self.model.decoder
        grid = tiles[0].shape[2:]
        patches = grid.numel()
        # Each tile's tokens are its patches, the register tokens, and one of zeros.
        tokens = patches + decoder.num_register_tokens + 1
        streams = torch.zeros((len(tiles), tokens, decoder.register_tokens.shape[-1]), device=self.blocks.device)
        streams[:, patches:-1] = decoder.register_tokens
        for stream, tile in zip(streams, tiles, strict=True):
            stream[:patches] = decoder.proj_in(tile[0].flatten(1).T)

        self._run_blocks_(streams, grid)

        patch_shape = (decoder.out_channels, decoder.patch_size_t, decoder.patch_size, decoder.patch_size)
        for target, stream in zip(out, streams, strict=True):
            values = decoder.proj_out(decoder.norm_out(stream[:patches]).to(tiles[0].dtype))
            pixels = values.view(*grid, *patch_shape).permute(3, 0, 4, 1, 5, 2, 6)
            target.view(pixels.shape).copy_(pixels)

    def _run_blocks_(self, streams: Tensor, grid: torch.Size) -> None:
        """Run every block over the ``[tiles, tokens, width]`` residual streams, in place."""
        device = streams.device
        # PyTorch's own float products give the same bits only for the same shapes.
        tiles_per_launch = min(len(streams), _TILES_PER_LAUNCH if backend_for(device).triton else 1)

        axes = [2 * torch.arange(0.5, size, device=device) / size - 1 for size in grid]
        positions = F.pad(torch.cartesian_prod(*axes), (0, 0, 0, streams.shape[1] - grid.numel()))
        # diffusers repeats each angle for the two halves of a head; the block takes it once.
        cos, sin = (table[0, :, 0].chunk(2, dim=1)[0] for table in self.model.decoder.rope(positions[None]))
        cos = cos.repeat(tiles_per_launch, 1)
        sin = sin.repeat(tiles_per_launch, 1)
        modulation_index = torch.zeros(len(cos), dtype=torch.int32, device=device)

        for weights, modulation in self.blocks:
            self.on_block()
            for batch in streams.split(tiles_per_launch):
                rows = batch.flatten(0, 1)
                attention = AttentionMetadata(Rotary(cos[: len(rows)], sin[: len(rows)]), len(batch))
                run_block_(rows, weights, modulation, modulation_index[: len(rows)], attention, _EXECUTION)


def _to_pixels(vae: Component, video: Tensor) -> Tensor:
    """Turn the decoder's ``[1, 3, frames, height, width]`` into ``[frames, height, width, 3]`` bytes on the CPU."""
    video = vae.require_finite(video)[0].permute(1, 2, 3, 0)
    mean = torch.tensor(PIXEL_MEAN, device=video.device)
    std = torch.tensor(PIXEL_STD, device=video.device)
    pixels = torch.empty(video.shape, dtype=torch.uint8, device=video.device)
    for target, frame in zip(pixels, video, strict=True):
        target.copy_((frame * std).add_(mean).clamp_(0, 1).mul_(255).round_())
    return _to_host(pixels) if pixels.is_cuda else pixels.cpu()


def _to_host(pixels: Tensor) -> Tensor:
    """Copy a tensor from the GPU, into pinned memory if the system has any left."""
    try:
        target = torch.empty(pixels.shape, dtype=pixels.dtype, pin_memory=True)
    except RuntimeError:
        with suppress(RuntimeError):
            pixels.new_zeros(1)  # the next launch reports the failure once more, which clears it
        return pixels.cpu()
    return target.copy_(pixels)
