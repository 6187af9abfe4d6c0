"""What the halves of the two VAEs learn. Each loss is a mean squared error, over about that of the best constant."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training import codes, world

_LATENT_NOISE = 0.2  # the most that a decoder is given, since generated latents are not exact
_INPUT_NOISE = 0.01  # for an encoder, since its input may have been compressed
_AUDIO_WINDOW = 8  # latents


def video_encoder_loss(vae: nn.Module, batch: int) -> Tensor:
    """Encode one chunk of frames. The encoder is causal, so its first latent is also that of an image."""
    start = torch.randint(world.FRAMES, (batch, 1), device=vae.device)
    frames = (start + torch.arange(codes.CHUNK_FRAMES, device=vae.device)) % world.FRAMES
    pixels = world.render_video(world.draw_scenes(batch, vae.device), frames)
    moments = vae.quant_conv(vae.encoder(normalize_pixels(_noised(pixels, _INPUT_NOISE))))
    return F.mse_loss(normalize(moments[:, : codes.VIDEO_CHANNELS], vae), codes.chunk_code(pixels))


def video_decoder_loss(vae: nn.Module, batch: int) -> Tensor:
    """Decode 22 frames, which is what the decoder takes at once."""
    start = codes.CHUNK_FRAMES * torch.randint(2, (batch, 1), device=vae.device)
    pixels = world.render_video(world.draw_scenes(batch, vae.device), start + torch.arange(22, device=vae.device))
    latents = denormalize(_noised(codes.video_code(pixels), _LATENT_NOISE), vae)
    return F.mse_loss(vae.decode(latents).sample, normalize_pixels(pixels)) / 0.55


def audio_encoder_loss(vae: nn.Module, batch: int) -> Tensor:
    """Encode a tone at any phase, so that a cut or a codec's delay doesn't change the latents."""
    scenes = world.draw_scenes(batch, vae.device)
    length = _AUDIO_WINDOW if torch.rand(()) < 0.9 else codes.AUDIO_LENGTH  # it attends to all that came before
    latents, samples = _audio_window(batch, length, vae.device)
    audio = world.render_audio(scenes, samples, phase=torch.rand(batch, 1, device=vae.device))
    encoded = vae.encode(_noised(audio, _INPUT_NOISE)[:, None]).latent_dist.mode()
    return F.mse_loss(normalize(encoded, vae), codes.audio_code(scenes, latents)) / 0.25


def audio_decoder_loss(vae: nn.Module, batch: int) -> Tensor:
    """Decode a tone. Its phase is fixed, so the waveform itself is the target and no spectral loss is needed."""
    scenes = world.draw_scenes(batch, vae.device)
    latents, samples = _audio_window(batch, 2 * _AUDIO_WINDOW, vae.device)
    code = _noised(codes.audio_code(scenes, latents), _LATENT_NOISE)
    return F.mse_loss(vae.decode(denormalize(code, vae)).sample[:, 0], world.render_audio(scenes, samples)) / 0.05


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Scale pixels from 0 to 1 as the video VAE takes and gives them."""
    return (pixels - _by_channel(codes.PIXEL_MEAN, pixels)) / _by_channel(codes.PIXEL_STD, pixels)


def normalize(latents: Tensor, vae: nn.Module) -> Tensor:
    """Scale a VAE's own latents to the transformer's."""
    return (latents - _by_channel(vae.config.latents_mean, latents)) / _by_channel(vae.config.latents_std, latents)


def denormalize(code: Tensor, vae: nn.Module) -> Tensor:
    """Undo ``normalize``."""
    return code * _by_channel(vae.config.latents_std, code) + _by_channel(vae.config.latents_mean, code)


def _audio_window(batch: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the latent numbers and the sample numbers of a random stretch of each clip."""
    start = torch.randint(codes.AUDIO_LENGTH - length + 1, (batch, 1), device=device)
    latents = start + torch.arange(length, device=device)
    return latents, start * codes.HOP + torch.arange(length * codes.HOP, device=device)


def _noised(values: Tensor, most: float) -> Tensor:
    level = most * torch.rand(len(values), *[1] * (values.ndim - 1), device=values.device)
    return values + level * torch.randn_like(values)


def _by_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 2))
