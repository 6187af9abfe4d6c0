"""Opening the two VAEs, and decoding sound."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from torch import Tensor

from h3q.checkpoint import vae_layouts
from h3q.checkpoint.component import AUDIO, VIDEO
from h3q.checkpoint.container import Container, read_container
from h3q.checkpoint.stored import Stored
from h3q.errors import H3QError
from h3q.parts.part import Part, empty_model, folder_config, require_kind

AUDIO_DECODER, AUDIO_ENCODER = ("dec_in_proj", "decoder"), ("encoder", "pre_block", "mean_proj", "logs_proj")
VIDEO_ENCODER = ("encoder", "quant_conv")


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


def denormalized(latents: Tensor, model: Any) -> Tensor:
    shape = (-1, *(1,) * (latents.ndim - 2))
    mean, std = (latents.new_tensor(model.config[key]).view(shape) for key in vae_layouts.STATISTICS)
    return latents * std + mean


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
