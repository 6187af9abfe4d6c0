"""Opening the video and audio VAEs."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio

from h3q.checkpoint.io.container import Container, read_container
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.kinds import AUDIO, VIDEO
from h3q.checkpoint.layouts import vae as vae_layout
from h3q.errors import H3QError
from h3q.loading.empty_model import empty_model, folder_config, require_kind
from h3q.models.component import Component


def open_video_vae(path: Path, settings: Path | None, device: torch.device, *, absent: bool = False) -> Component:
    """On a GPU the decoder's products run in FP16, the dtype in which it is published."""
    container, model = _open(path, settings, AutoencoderKLMiniMaxH3, VIDEO, absent)
    tensors = _weights(container)
    if vae_layout.is_comfyui_video(tensors):
        tensors = vae_layout.video_from_comfyui(tensors, model.config.decoder_attention_head_dim)

    def rename(layer: str) -> list[str]:
        name = vae_layout.video_name(f"{layer}.")[:-1]
        return [name.replace("to_qkv", f"to_{part}") for part in "qkv"] if name.endswith("to_qkv") else [name]

    dtype = _dtypes(model, torch.float16 if device.type == "cuda" else torch.float32)
    return Component.of(path, container, model, None if absent else tensors, dtype, rename)


def open_audio_vae(path: Path, settings: Path | None, *, absent: bool = False) -> Component:
    container, model = _open(path, settings, AutoencoderKLMiniMaxH3Audio, AUDIO, absent)
    tensors = vae_layout.with_weight_norm(_weights(container), model.state_dict())
    return Component.of(path, container, model, None if absent else tensors, _dtypes(model, torch.float32))


def _open(path: Path, settings: Path | None, kind: Any, name: str, absent: bool) -> tuple[Container, Any]:
    """``settings`` is a folder whose config.json, if it has one, replaces the released model's."""
    container, config = Container() if absent else read_container(path), folder_config(settings)
    if not absent:
        require_kind(path, container, name)
    for key in vae_layout.STATISTICS:
        if (tensor := container.tensors.get(key)) and tensor.count <= 4096:
            config[key] = tensor.load().flatten().tolist()
    model = empty_model(path, lambda: kind.from_config(config))
    if not absent and any(len(config.get(key) or ()) != model.config.latent_channels for key in vae_layout.STATISTICS):
        raise H3QError(
            f"{path} has no latents_mean and latents_std that fit, as tensors or in a config. Download it again."
        )
    return container, model


def _weights(container: Container) -> Mapping[str, Stored]:
    return {name: tensor for name, tensor in container.tensors.items() if name not in vae_layout.STATISTICS}


def _dtypes(model: Any, usual: torch.dtype) -> Callable[[str], torch.dtype]:
    in_fp32 = set(model._keep_in_fp32_modules)
    return lambda name: torch.float32 if in_fp32 & set(name.split(".")) else usual
