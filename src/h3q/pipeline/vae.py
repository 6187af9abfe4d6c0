"""Decoding latents with diffusers' two VAEs."""

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from torch import Tensor

from h3q.checkpoint.container import read_container, read_json
from h3q.errors import H3QError
from h3q.pipeline.component import Component

_PIXEL_MEAN, _PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def open_video_vae(path: Path, device: torch.device) -> Component:
    """On a GPU its matrix products run in FP16, the dtype in which it is published."""
    return _open(path, AutoencoderKLMiniMaxH3, torch.float16 if device.type == "cuda" else torch.float32)


def open_audio_vae(path: Path) -> Component:
    return _open(path, AutoencoderKLMiniMaxH3Audio, torch.float32)


def _open(path: Path, model: Any, dtype: torch.dtype) -> Component:
    config, in_fp32 = read_json(path / "config.json"), set(model._keep_in_fp32_modules)
    return Component(
        path,
        lambda: model.from_config(config),
        read_container(path).tensors,
        needed=lambda name: True,
        dtype=lambda name: torch.float32 if in_fp32 & set(name.split(".")) else dtype,
    )


@torch.no_grad()
def decode_video(vae: Component, latents: Tensor, frames: int, device: torch.device) -> Tensor:
    """``[frames, height, width, 3]`` bytes on the CPU."""
    with vae.loaded(device, "post_quant_conv", "decoder") as model:
        z = _denormalized(latents.to(device), model)
        if z.shape[2] < model.tokens_chunk_size:  # too short for one chunk: repeat the last latent, as ComfyUI does
            z = torch.cat((z, z[:, :, -1:].expand(-1, -1, model.tokens_chunk_size, -1, -1)), dim=2)
        video = model.decode(z, return_dict=False)[0][0, :, :frames].permute(1, 2, 3, 0)
    mean, std = torch.tensor(_PIXEL_MEAN, device=device), torch.tensor(_PIXEL_STD, device=device)
    pixels = torch.empty(video.shape, dtype=torch.uint8)
    for i, frame in enumerate(video):
        pixels[i] = ((_finite(frame, vae).float() * std + mean).clamp(0, 1) * 255).round().byte()
    return pixels


@torch.no_grad()
def decode_audio(vae: Component, latents: Tensor, device: torch.device) -> Tensor:
    """``[2, samples]`` on the CPU."""
    with vae.loaded(device, "dec_in_proj", "decoder") as model:
        return _finite(model.decode(_denormalized(latents.to(device), model), return_dict=False)[0], vae)[:, 0].cpu()


def _denormalized(latents: Tensor, model: Any) -> Tensor:
    shape = (-1, *(1,) * (latents.ndim - 2))
    mean, std = (
        latents.new_tensor(values).view(shape) for values in (model.config.latents_mean, model.config.latents_std)
    )
    return latents * std + mean


def _finite(decoded: Tensor, vae: Component) -> Tensor:
    if not decoded.isfinite().all():
        raise H3QError(f"{vae.path} gave NaN or infinity while decoding, so it may be damaged. Download it again.")
    return decoded
