"""Running H3-Image's VAE, a tile at a time. Its latents are those of a video of one frame."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from h3q.arithmetic import FP32_BYTES
from h3q.checkpoint.layouts.vae import BLOCKS
from h3q.models import video_decoder, video_encoder
from h3q.models.component import Component
from h3q.models.tiles import Tiling
from h3q.models.vae import denormalized, pixel_statistics, repeatable_convolutions
from h3q.models.video_decoder import DecoderBlock, TileDecoder
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.offload import LayerOffloader
from h3q.sampling.latents import PATCH_SIDE

_TILES_PER_LAUNCH = 128  # about as many rows as a video's launch has
_PIXEL_ROWS = 256  # that are turned into bytes at a time
_RGB = 3


@torch.no_grad()
def decode_image(
    vae: Component,
    blocks: LayerOffloader[DecoderBlock],
    latents: Tensor,
    tiles_at_once: int,
    ranks: ParallelGroup,
    on_block: Callable[[], None] = lambda: None,
) -> Tensor:
    """Decode normalized ``[1, channels, 1, rows, columns]`` latents into ``[height, width, 3]`` bytes on the CPU.

    ``blocks`` hold ``video_decoder.block_specs``. Each rank decodes its share of the tiles, and gets the whole image.
    ``on_block`` is called before each block, and may raise to cancel.
    """
    ratio = vae.config.pixels_per_latent
    tiling = Tiling.of(latents.shape[3], latents.shape[4], ratio)
    with vae.loaded(blocks.device, *video_decoder.AROUND_BLOCKS, without=BLOCKS) as model:
        decoder = TileDecoder(vae, blocks, tiles_at_once, ranks, on_block, _TILES_PER_LAUNCH)
        own_latents = denormalized(latents[:, :, 0].to(blocks.device), model)
        tiles = decoder.decode(own_latents, tiling)
    vae.require_finite(torch.stack(tiles.aminmax()))
    image = tiling.scaled(ratio).stitch(tiles.unbind())[:, 0].permute(1, 2, 0)
    del tiles

    mean, std = pixel_statistics(image.device)
    pixels = torch.empty(image.shape, dtype=torch.uint8, device=image.device)
    for target, rows in zip(pixels.split(_PIXEL_ROWS), image.split(_PIXEL_ROWS), strict=True):
        target.copy_((rows * std).add_(mean).clamp_(0, 1).mul_(255))  # truncated, not rounded, as MiniMax does
    return pixels.cpu()


def decoding_bytes(vae: Component, height: int, width: int, tiles_at_once: int, device: torch.device) -> int:
    """Return the device memory that decoding an image takes, beyond the blocks' weights."""
    tiles = video_decoder.tile_bytes(vae, height, width, 1, tiles_at_once, _TILES_PER_LAUNCH, device)
    image = _RGB * height * width * vae.dtype("decoder").itemsize
    pixels = _RGB * width * (height + _PIXEL_ROWS * FP32_BYTES)
    weights = vae.layer_spec(*video_decoder.AROUND_BLOCKS, without=BLOCKS).nbytes
    return weights + tiles.results + max(tiles.running, image + pixels)


@torch.no_grad()
def encode_images(
    vae: Component, images: Sequence[Tensor], device: torch.device, on_image: Callable[[], None] = lambda: None
) -> list[Tensor]:
    """Return the posterior of each ``[height, width, 3]`` bytes, on the CPU, for ``sample_latents``.

    An image is cropped at its bottom and right to whole latents.
    """
    ratio = vae.config.pixels_per_latent
    posteriors: list[Tensor] = []
    if not images:
        return posteriors
    with vae.loaded(device, *video_encoder.ENCODER) as model, repeatable_convolutions():
        for image in images:
            height, width = (side // ratio * ratio for side in image.shape[:2])
            posterior = video_encoder.encode_chunk(model, image[None, :height, :width].to(device), 1)
            posteriors.append(vae.require_finite(posterior))
            on_image()
    return posteriors


def sample_latents(vae: Component, posterior: Tensor, generator: torch.Generator) -> Tensor:
    """Draw an image's normalized latents, ``[1, channels, 1, rows, columns]``, cropped to whole tokens.

    Unlike the video VAE's, the draw is from the request's own generator, which must be on the CPU.
    """
    latents = video_encoder.sample_posterior(vae, [posterior], 0, generator)
    rows, columns = (side // PATCH_SIDE * PATCH_SIDE for side in latents.shape[3:])
    return vae.require_finite(latents[..., :rows, :columns].contiguous())


def encoding_bytes(vae: Component, pixels: int) -> int:
    """Return the device memory that encoding an image of so many pixels takes, weights included."""
    return video_encoder.work_bytes(vae, 1, pixels)
