"""Opening the two VAEs, encoding with both, and decoding sound."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from h3q.checkpoint import vae_layouts
from h3q.checkpoint.component import AUDIO, VIDEO
from h3q.checkpoint.container import Container, read_container
from h3q.checkpoint.stored import Stored
from h3q.errors import H3QError
from h3q.parts.part import Part, empty_model, folder_config, require_kind

AUDIO_DECODER, AUDIO_ENCODER = ("dec_in_proj", "decoder"), ("encoder", "pre_block", "mean_proj", "logs_proj")
VIDEO_ENCODER = ("encoder", "quant_conv")
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_POSTERIOR_SEED = 42  # H3's own, whatever the request's seed is


def open_video_vae(path: Path, settings: Path | None, device: torch.device, *, absent: bool = False) -> Part:
    """On a GPU the decoder's products run in FP16, the dtype in which it is published."""
    container, model = _open(path, settings, AutoencoderKLMiniMaxH3, VIDEO, absent)
    tensors = _weights(container)
    if vae_layouts.is_comfyui_video(tensors):
        tensors = vae_layouts.video_from_comfyui(tensors, model.config.decoder_attention_head_dim)

    def rename(layer: str) -> list[str]:
        name = vae_layouts.video_name(f"{layer}.")[:-1]
        return [name.replace("to_qkv", f"to_{part}") for part in "qkv"] if name.endswith("to_qkv") else [name]

    dtype = _dtypes(model, torch.float16 if device.type == "cuda" else torch.float32)
    return Part.of(path, container, model, None if absent else tensors, dtype, rename)


def open_audio_vae(path: Path, settings: Path | None, *, absent: bool = False) -> Part:
    container, model = _open(path, settings, AutoencoderKLMiniMaxH3Audio, AUDIO, absent)
    tensors = vae_layouts.with_weight_norm(_weights(container), model.state_dict())
    return Part.of(path, container, model, None if absent else tensors, _dtypes(model, torch.float32))


def _open(path: Path, settings: Path | None, kind: Any, name: str, absent: bool) -> tuple[Container, Any]:
    """``settings`` is a folder whose config.json, if it has one, replaces the released model's."""
    container, config = Container() if absent else read_container(path), folder_config(settings)
    if not absent:
        require_kind(path, container, name)
    for key in vae_layouts.STATISTICS:
        if (tensor := container.tensors.get(key)) and tensor.count <= 4096:
            config[key] = tensor.load().flatten().tolist()
    model = empty_model(path, lambda: kind.from_config(config))
    if not absent and any(len(config.get(key) or ()) != model.config.latent_channels for key in vae_layouts.STATISTICS):
        raise H3QError(
            f"{path} has no latents_mean and latents_std that fit, as tensors or in a config. Download it again."
        )
    return container, model


def _weights(container: Container) -> Mapping[str, Stored]:
    return {name: tensor for name, tensor in container.tensors.items() if name not in vae_layouts.STATISTICS}


def _dtypes(model: Any, usual: torch.dtype) -> Callable[[str], torch.dtype]:
    in_fp32 = set(model._keep_in_fp32_modules)
    return lambda name: torch.float32 if in_fp32 & set(name.split(".")) else usual


def _statistics(latents: Tensor, model: Any) -> list[Tensor]:
    shape = (-1, *(1,) * (latents.ndim - 2))
    return [latents.new_tensor(model.config[key]).view(shape) for key in vae_layouts.STATISTICS]


def denormalized(latents: Tensor, model: Any) -> Tensor:
    mean, std = _statistics(latents, model)
    return latents * std + mean


def _normalized(latents: Tensor, vae: Part) -> Tensor:
    mean, std = _statistics(latents, vae.model)
    return vae.finite((latents - mean) / std)


@torch.no_grad()
def encode_videos(vae: Part, videos: Sequence[Tensor], device: torch.device) -> list[Tensor]:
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
def encode_sounds(vae: Part, sounds: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Each is ``[2, samples]``, and becomes the left side's rows followed by the right's."""
    with vae.loaded(device, *AUDIO_ENCODER) as model:
        found = [model.encode(sound.to(device)[:, None], return_dict=False)[0].mode().cpu() for sound in sounds]
    return [_normalized(latents, vae).transpose(1, 2).flatten(0, 1) for latents in found]


def encoding_bytes(video_vae: Part, audio_vae: Part, frames: int, pixels: int, samples: int) -> int:
    """An encoder's weights and activations, for a run of so many frames and pixels in all, or for a sound."""
    model = video_vae.model
    tile = model.tile_sample_min_height**2 * model.config.block_out_channels[0] * 4
    pictures = video_vae.unit(*VIDEO_ENCODER).nbytes + (7 * frames + 5) * tile + 12 * pixels
    weights = 2 * audio_vae.unit(*AUDIO_ENCODER).nbytes  # twice, for weight norm
    return int(max(pictures, weights + 8 * samples * 2 * audio_vae.model.config.encoder_dim * 4 if samples else 0))


@torch.no_grad()
def decode_audio(vae: Part, latents: Tensor, device: torch.device) -> Tensor:
    """``[2, samples]`` on the CPU."""
    with vae.loaded(device, *AUDIO_DECODER) as model:
        return vae.finite(model.decode(denormalized(latents.to(device), model), return_dict=False)[0])[:, 0].cpu()


def audio_work_bytes(vae: Part, seconds: float) -> int:
    """Its weights twice, for weight norm, and a dozen of its widest activations."""
    config = vae.model.config
    widest = 2 * seconds * config.sampling_rate * (config.decoder_dim >> len(config.decoder_rates)) * 4
    return int(2 * vae.unit(*AUDIO_DECODER).nbytes + 12 * widest)
