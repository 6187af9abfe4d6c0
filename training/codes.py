"""The normalized latents that every stage agrees on beforehand.

The encoders learn to give these codes, the decoders to undo them, and the transformer to generate them. So no stage
waits for another, and training one again spoils none of the rest.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from training.world import PITCHES, SAMPLES, Scenes, loudness

VIDEO_CHANNELS = 24
AUDIO_CHANNELS = 32
CHUNK_FRAMES = 17
CHUNK_LATENTS = 5
HOP = 800  # samples to an audio latent
AUDIO_LENGTH = SAMPLES // HOP

PIXEL_MEAN = (0.485, 0.456, 0.406)  # by which H3's video VAE takes and gives pixels
PIXEL_STD = (0.229, 0.224, 0.225)
CODE_MEAN = 0.1  # of the world's pixels, roughly
CODE_STD = 0.17

_AMPLITUDE_MEAN = 0.12
# About twice the true spread. At unit variance the pitch shows through nearly any noise, which would leave the
# transformer little reason to read it from the prompt.
_AMPLITUDE_SCALE = 0.3


def chunk_code(pixels: Tensor) -> Tensor:
    """Return the latents of an image, or of up to 17 frames that start a chunk.

    A latent covers 4 frames of 16x16 pixels. Its channels are the mean colors of the four quarters, in the second frame
    and in the fourth. A chunk's first latent covers one frame, so half of its channels are zero.
    """
    means = F.avg_pool3d(pixels[:, :, ::2], (1, 8, 8))
    padded = F.pad((means - CODE_MEAN) / CODE_STD, (0, 0, 0, 0, 1, 0))
    batch, colors, frames, height, width = padded.shape
    corners = padded.view(batch, colors, frames // 2, 2, height // 2, 2, width // 2, 2)
    return corners.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)


def video_code(pixels: Tensor) -> Tensor:
    """Return the 5k+2 latent frames of 17k+5 frames."""
    return torch.cat([chunk_code(chunk) for chunk in pixels.split(CHUNK_FRAMES, dim=2)], dim=2)


def audio_code(scenes: Scenes, latents: Tensor | None = None) -> Tensor:
    """Return ``[scenes, 32, latents]``: the low and the high tone's amplitudes, in turn. ``latents`` picks some."""
    if latents is None:
        latents = torch.arange(AUDIO_LENGTH, device=scenes.device)
    amplitude = loudness(scenes, (latents + 0.5) * HOP)
    by_pitch = F.one_hot(scenes.pitch, len(PITCHES))[:, :, None] * amplitude[:, None]
    return (by_pitch.repeat(1, AUDIO_CHANNELS // len(PITCHES), 1) - _AMPLITUDE_MEAN) / _AMPLITUDE_SCALE
