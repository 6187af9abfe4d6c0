"""A seed's noise, drawn on the CPU in the order and shapes that diffusers uses: conditions, then video, then audio."""

import math

import torch
from torch import Tensor

from h3q.sampling.latents import AUDIO_CHANNELS, PATCH_SIDE, Latents, LatentShape, rows_to_audio, rows_to_latents

CONDITION_TIMESTEP = 0.999  # a conditioning image or video is this much latent, and the rest noise


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def noised_condition(video: Tensor, generator: torch.Generator) -> Tensor:
    """Mix the trace of noise that H3 was trained with into a conditioning image's or video's latents, or rows."""
    timestep = torch.tensor(CONDITION_TIMESTEP, dtype=torch.float32, device="cpu")
    return timestep * video + (1 - timestep) * _normal(generator, *video.shape)


def starting_noise(shape: LatentShape, generator: torch.Generator) -> Latents:
    """Draw the latents that sampling starts from."""
    video = _normal(generator, 1, shape.video_channels, shape.frames, shape.height, shape.width)
    audio_rows = _normal(generator, AUDIO_CHANNELS * shape.audio_length, shape.audio_channels)
    return Latents(video, rows_to_audio(audio_rows))


def fresh_noise(shape: LatentShape, generator: torch.Generator) -> Latents:
    """Draw the noise that a stochastic sampler adds after a step."""
    video_rows = _normal(generator, math.prod(shape.grid), shape.video_channels * PATCH_SIDE**2)
    audio_rows = _normal(generator, AUDIO_CHANNELS * shape.audio_length, shape.audio_channels)
    return rows_to_latents(video_rows, audio_rows, shape)
