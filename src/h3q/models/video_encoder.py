"""The video VAE's encoder, for keyframes and references. The device sees 17 frames at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from h3q.models.component import Component
from h3q.models.vae import PIXEL_MEAN, PIXEL_STD, normalized, repeatable_convolutions

_ENCODER = ("encoder", "quant_conv")
_POSTERIOR_SEED = 42  # H3's own, whatever the request's seed is


@torch.no_grad()
def encode_videos(
    vae: Component,
    videos: Sequence[Tensor],
    device: torch.device,
    on_frames: Callable[[int], None] = lambda count: None,
) -> list[Tensor]:
    """Return the latents of each ``[frames, height, width, 3]`` bytes, on the CPU. An image is one frame.

    ``on_frames`` is given the number of frames in each chunk, once that is encoded.
    """
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

    latents: list[Tensor] = []
    if not videos:
        return latents
    with vae.loaded(device, *_ENCODER) as model, repeatable_convolutions():
        for video in videos:
            is_image = len(video) == 1
            chunk_length = 1 if is_image else model.config.clip_length
            chunks = []
            for frames in video.split(chunk_length):
                chunks.append(_encode_chunk(model, frames.to(device), chunk_length, vae.dtype("encoder")))
                on_frames(len(frames))
            moments = torch.cat(chunks, dim=2)
            if not is_image:  # these stand for the padding of the last chunk
                moments = moments[:, :, : moments.shape[2] - model.config.token_drop]
            sample = DiagonalGaussianDistribution(moments).sample(torch.Generator().manual_seed(_POSTERIOR_SEED))
            rounded = sample.half().float()  # H3 was trained on FP16 samples
            latents.append(vae.require_finite(normalized(rounded, model)))
    return latents


def _encode_chunk(model: Any, frames: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """Return the posterior's means and log variances for frames, padded to ``length`` by repeating the last."""
    mean, std = (torch.tensor(values, device=frames.device).view(3, 1, 1, 1) for values in (PIXEL_MEAN, PIXEL_STD))
    padded = frames[torch.arange(length).clamp(max=len(frames) - 1)]
    pixels = padded.permute(3, 0, 1, 2).float().div_(255).sub_(mean).div_(std)[None].to(dtype)
    del padded
    moments: Tensor = model._encode_clip(pixels)
    return moments.cpu()


def work_bytes(vae: Component, frames: int, pixels: int) -> int:
    """Return the VRAM of the encoder's weights and activations, for a chunk of so many frames and pixels in all."""
    model = vae.model
    tile_activation = model.tile_sample_min_height**2 * model.config.block_out_channels[0] * 4
    activations = 7 * frames + 5  # of that size, measured
    return int(vae.layer_spec(*_ENCODER).nbytes + activations * tile_activation + 3 * 4 * pixels)
