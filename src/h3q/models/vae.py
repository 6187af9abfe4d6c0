"""Opening the two VAEs, encoding with both, and decoding sound."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from h3q.checkpoint.layouts import vae as vae_layout
from h3q.models.component import Component

AUDIO_DECODER, AUDIO_ENCODER = ("dec_in_proj", "decoder"), ("encoder", "pre_block", "mean_proj", "logs_proj")
VIDEO_ENCODER = ("encoder", "quant_conv")
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_POSTERIOR_SEED = 42  # H3's own, whatever the request's seed is


def _statistics(latents: Tensor, model: Any) -> list[Tensor]:
    shape = (-1, *(1,) * (latents.ndim - 2))
    return [latents.new_tensor(model.config[key]).view(shape) for key in vae_layout.STATISTICS]


def denormalized(latents: Tensor, model: Any) -> Tensor:
    mean, std = _statistics(latents, model)
    return latents * std + mean


def _normalized(latents: Tensor, vae: Component) -> Tensor:
    mean, std = _statistics(latents, vae.model)
    return vae.finite((latents - mean) / std)


@torch.no_grad()
def encode_videos(vae: Component, videos: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Each is ``[frames, height, width, 3]`` bytes. The device sees 17 frames at a time, however long it is."""
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1, 1) for values in (PIXEL_MEAN, PIXEL_STD))

    def moments(model: Any, frames: Tensor, length: int) -> Tensor:
        pixels = frames.to(device)[torch.arange(length).clamp(max=len(frames) - 1)].permute(3, 0, 1, 2).float()
        pixels = pixels.div_(255).sub_(mean).div_(std)[None].to(vae.dtype("encoder"))
        result: Tensor = model._encode_clip(pixels)
        return result.cpu()

    def encode(model: Any, video: Tensor) -> Tensor:
        length, dropped = (1, 0) if len(video) == 1 else (model.config.clip_length, model.config.token_drop)
        found = torch.cat([moments(model, frames, length) for frames in video.split(length)], dim=2)
        posterior = DiagonalGaussianDistribution(found[:, :, : found.shape[2] - dropped])
        return _normalized(posterior.sample(torch.Generator().manual_seed(_POSTERIOR_SEED)).half().float(), vae)

    with vae.loaded(device, *VIDEO_ENCODER) as model:
        return [encode(model, video) for video in videos]


@torch.no_grad()
def encode_sounds(vae: Component, sounds: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Each is ``[2, samples]``, and becomes the left side's rows followed by the right's."""
    with vae.loaded(device, *AUDIO_ENCODER) as model:
        found = [model.encode(sound.to(device)[:, None], return_dict=False)[0].mode().cpu() for sound in sounds]
    return [_normalized(latents, vae).transpose(1, 2).flatten(0, 1) for latents in found]


def encoding_bytes(video_vae: Component, audio_vae: Component, frames: int, pixels: int, samples: int) -> int:
    """An encoder's weights and activations, for a run of so many frames and pixels in all, or for a sound."""
    model = video_vae.model
    tile = model.tile_sample_min_height**2 * model.config.block_out_channels[0] * 4
    pictures = video_vae.unit(*VIDEO_ENCODER).nbytes + (7 * frames + 5) * tile + 12 * pixels
    weights = 2 * audio_vae.unit(*AUDIO_ENCODER).nbytes  # twice, for weight norm
    return int(max(pictures, weights + 8 * samples * 2 * audio_vae.model.config.encoder_dim * 4 if samples else 0))


@torch.no_grad()
def decode_audio(vae: Component, latents: Tensor, device: torch.device) -> Tensor:
    """``[2, samples]`` on the CPU."""
    with vae.loaded(device, *AUDIO_DECODER) as model:
        return vae.finite(model.decode(denormalized(latents.to(device), model), return_dict=False)[0])[:, 0].cpu()


def audio_work_bytes(vae: Component, seconds: float) -> int:
    """Its weights twice, for weight norm, and a dozen of its widest activations."""
    config = vae.model.config
    widest = 2 * seconds * config.sampling_rate * (config.decoder_dim >> len(config.decoder_rates)) * 4
    return int(2 * vae.unit(*AUDIO_DECODER).nbytes + 12 * widest)
