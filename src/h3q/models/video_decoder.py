"""Running the video VAE's decoder, a transformer that uses H3's own block, over a clip's chunks and tiles.

Frames come out a temporal chunk at a time, so memory doesn't grow with the clip's length.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.arithmetic import FP32_BYTES, ceil_div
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
from h3q.models.shapes.video_vae import VideoVaeConfig
from h3q.models.tiles import Tiling, fade_in_
from h3q.models.vae import latent_statistics, pixel_statistics
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.offload import LayerOffloader, LayerSpec
from h3q.runtime.transfer import HostCopy, to_device

DecoderBlock = tuple[BlockWeights, Tensor]  # with its modulation: no shift or scale, and its layer scales as gates

AROUND_BLOCKS = ("post_quant_conv", "decoder")  # without the blocks, these stay on the device while it decodes
_TILES_PER_LAUNCH = 28
_EXECUTION = ExecutionConfig(attn_chunk_budget=0)
_MODULATION_VECTORS = 6  # a shift, a scale and a gate for attention, and then for the MLP
_ATTENTION_GATE = 2
_MLP_GATE = 5
_RGB = 3


def block_specs(vae: Component) -> list[LayerSpec[DecoderBlock]]:
    """Return the spec of each of the decoder's blocks, for an offloader."""
    config = vae.config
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


def block_runs(vae: Component, height: int, width: int, tiles_at_once: int, ranks: ParallelGroup) -> int:
    """Return how many times this rank runs a block, for an image or for one chunk of a video."""
    tiles = ranks.partition(tile_count(vae, height, width))[ranks.rank]
    return int(ceil_div(tiles.stop - tiles.start, tiles_at_once) * vae.config.decoder_num_layers)


def tile_count(vae: Component, height: int, width: int) -> int:
    """Return how many tiles a frame of this many pixels is decoded in."""
    return len(_tiling(vae.config, height, width).tiles)


def _tiling(config: VideoVaeConfig, height: int, width: int) -> Tiling:
    ratio = config.pixels_per_latent
    return Tiling.of(height // ratio, width // ratio, ratio)


class TileBytes(NamedTuple):
    """The device memory that a ``TileDecoder`` takes."""

    running: int  # while the blocks run
    results: int


def tile_bytes(
    vae: Component,
    height: int,
    width: int,
    latent_frames: int,
    tiles_at_once: int,
    tiles_per_launch: int,
    device: torch.device,
) -> TileBytes:
    """Return the device memory that decoding the tiles of some latent frames takes, beyond the weights."""
    config = vae.config
    dtype = vae.dtype("decoder")
    tiling = _tiling(config, height, width)
    patches = latent_frames * math.prod(tiling.tile_size)
    tokens = patches + config.decoder_num_register_tokens + 1
    head_dim = config.decoder_attention_head_dim
    footprint = BlockFootprint.of(_block_layers(vae, f"{BLOCKS}.0"), {}, head_dim, dtype, device)
    residual_streams = tiles_at_once * tokens * config.decoder_width * FP32_BYTES
    running = residual_streams + footprint.peak(tokens, _EXECUTION, min(tiles_at_once, tiles_per_launch))
    return TileBytes(running, len(tiling.tiles) * patches * math.prod(config.patch_shape) * dtype.itemsize)


def work_bytes(vae: Component, height: int, width: int, tiles_at_once: int, device: torch.device) -> int:
    """Return the device memory that decoding takes, beyond the blocks' weights."""
    config = vae.config
    latent_frames = config.chunk_latents + config.overlap_latents
    tiles = tile_bytes(vae, height, width, latent_frames, tiles_at_once, _TILES_PER_LAUNCH, device)
    stitched_chunk = latent_frames * config.frames_per_latent * _RGB * height * width * vae.dtype("decoder").itemsize
    kept_overlap = stitched_chunk // 3
    weights = vae.layer_spec(*AROUND_BLOCKS, without=BLOCKS).nbytes
    return int(weights + kept_overlap + tiles.results + max(tiles.running, stitched_chunk + kept_overlap))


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

    Each rank decodes its share of every chunk's tiles, and only rank 0 stitches and yields them. ``on_block`` is called
    before each block, and may raise to cancel.
    """

    def arrived(chunk: _Chunk) -> Iterator[Tensor]:
        if not chunk.extremes.result().isfinite().all():
            raise vae.non_finite_error()
        return (copy.result() for copy in chunk.pixels)

    with vae.loaded(blocks.device, *AROUND_BLOCKS, without=BLOCKS):
        decoder = _ClipDecoder(TileDecoder(vae, blocks, tiles_at_once, ranks, on_block, _TILES_PER_LAUNCH))
        previous = None
        # A chunk is handed over only once the next is launched, so that the GPU never waits for the reader.
        for chunk in decoder.launch_chunks(latents, frames):
            if previous:
                yield from arrived(previous)
            previous = chunk
        if previous:
            yield from arrived(previous)


class _Chunk(NamedTuple):
    """One temporal chunk, on its way to the host."""

    extremes: HostCopy  # of its tiles' values, from which every rank learns of NaN or infinity at the same point
    pixels: list[HostCopy]


class _ClipDecoder:
    """Launches the work of decoding, without ever waiting for the device."""

    def __init__(self, tiles: "TileDecoder") -> None:
        self.tiles = tiles
        self.config = tiles.config
        self.device = tiles.blocks.device
        self.pixel_mean, self.pixel_std = pixel_statistics(self.device)

    def launch_chunks(self, latents: Tensor, frames: int) -> Iterator[_Chunk]:
        """Yield each chunk once its work is launched. A chunk fades in from the frames that the last one ran over."""
        config = self.config
        device = self.device
        stride = config.chunk_latents
        length = stride + config.overlap_latents
        padding = config.padding_frames
        if latents.shape[2] < length:  # too short for one chunk: repeat the last latent, as ComfyUI does
            latents = torch.cat((latents, latents[:, :, -1:].expand(-1, -1, stride, -1, -1)), dim=2)
        tiling = Tiling.of(latents.shape[3], latents.shape[4], config.pixels_per_latent)
        mean, std = (values.to(device) for values in latent_statistics(latents, self.tiles.model))
        starts = range(0, latents.shape[2] - length + 1, stride)

        tail = None
        for index, start in enumerate(starts):
            window = to_device(latents[:, :, start : start + length], device)
            tiles = self.tiles.decode(window * std + mean, tiling)
            chunk = _Chunk(HostCopy(torch.stack(tiles.aminmax())), [])
            if self.tiles.ranks.is_main:
                video = tiling.scaled(config.pixels_per_latent).stitch(tiles.unbind())[:, padding:]
                del tiles
                head = video[:, : config.clip_length]
                if tail is not None:
                    fade_in_(head, tail, tail.shape[1], dim=-3)
                tail = video[:, config.clip_length + padding :].clone()
                frames_left = frames - index * config.clip_length
                chunk.pixels.append(self._to_pixels(head[:, :frames_left]))
                if start == starts[-1] and frames_left > config.clip_length:
                    chunk.pixels.append(self._to_pixels(tail[:, : frames_left - config.clip_length]))
                del video, head
            else:
                del tiles
            yield chunk

    def _to_pixels(self, video: Tensor) -> HostCopy:
        """Turn the decoder's ``[3, frames, height, width]`` into ``[frames, height, width, 3]`` bytes for the host."""
        video = video.permute(1, 2, 3, 0)
        pixels = torch.empty(video.shape, dtype=torch.uint8, device=video.device)
        for target, frame in zip(pixels, video, strict=True):
            target.copy_((frame * self.pixel_std).add_(self.pixel_mean).clamp_(0, 1).mul_(255).round_())
        return HostCopy(pixels)


class TileDecoder:
    """Runs the decoder over the tiles of a few latent frames, or of an image's latents, which have no axis for them."""

    def __init__(
        self,
        vae: Component,
        blocks: LayerOffloader[DecoderBlock],
        tiles_at_once: int,
        ranks: ParallelGroup,
        on_block: Callable[[], None],
        tiles_per_launch: int,
    ) -> None:
        self.model = vae.model
        self.config: VideoVaeConfig = vae.config
        self.dtype = vae.dtype("post_quant_conv")
        self.blocks = blocks
        self.tiles_at_once = tiles_at_once
        self.ranks = ranks
        self.on_block = on_block
        # PyTorch's own float products give the same bits only for the same shapes.
        self.tiles_per_launch = tiles_per_launch if backend_for(blocks.device).triton else 1

    def decode(self, latents: Tensor, tiling: Tiling) -> Tensor:
        """Return all the ranks' tiles of the VAE's own latents, as ``[tiles, 3, frames, height, width]``."""
        config = self.config
        latents = latents.to(self.dtype)
        tile_size = tiling.scaled(config.pixels_per_latent).tile_size
        frames = latents.shape[2:-2].numel() * config.frames_per_latent
        decoded = latents.new_empty((len(tiling.tiles), _RGB, frames, *tile_size))

        shares = self.ranks.partition(len(tiling.tiles))
        own_tiles = tiling.tiles[shares[self.ranks.rank]]
        own_results = decoded[shares[self.ranks.rank]]
        for batch in chunk_slices(len(own_tiles), self.tiles_at_once):
            tiles = [self.model.post_quant_conv(latents[..., rows, columns]) for rows, columns in own_tiles[batch]]
            self._decode_batch_(own_results[batch], tiles)
        return self.ranks.share_rows_(decoded, shares)

    def _decode_batch_(self, out: Tensor, tiles: list[Tensor]) -> None:
        """Decode a batch of tiles into ``out``.

        They share each block's arrival on the device. Nothing that mixes rows sees more than one tile, so their number
        changes no bit.
        """
        decoder = self.model.decoder
        grid = tiles[0].shape[2:]
        patches = grid.numel()
        _, registers, width = decoder.register_tokens.shape
        # Each tile's tokens are its patches, the register tokens, and one of zeros.
        streams = torch.zeros((len(tiles), patches + registers + 1, width), device=self.blocks.device)
        streams[:, patches:-1] = decoder.register_tokens
        for stream, tile in zip(streams, tiles, strict=True):
            stream[:patches] = decoder.proj_in(tile[0].flatten(1).T)

        self._run_blocks_(streams, grid)

        for target, stream in zip(out, streams, strict=True):
            values = decoder.proj_out(decoder.norm_out(stream[:patches]).to(self.dtype))
            pixels = values.view(-1, *grid[-2:], *self.config.patch_shape).permute(3, 0, 4, 1, 5, 2, 6)
            target.view(pixels.shape).copy_(pixels)

    def _run_blocks_(self, streams: Tensor, grid: torch.Size) -> None:
        """Run every block over the ``[tiles, tokens, width]`` residual streams, in place."""
        device = streams.device
        tiles_per_launch = min(len(streams), self.tiles_per_launch)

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
