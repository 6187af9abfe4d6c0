"""Opening a set of components and checking that they belong together. No weights are read."""

from dataclasses import dataclass
from typing import Any

import torch

from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.source import Checkpoint, open_checkpoint
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.config import ModelConfig
from h3q.errors import H3QError
from h3q.loading.paths import TOKENIZER, ModelPaths, check_task
from h3q.loading.text_encoder import open_text_encoder
from h3q.loading.tokenizer import open_tokenizer
from h3q.loading.vae import open_audio_vae, open_video_vae
from h3q.models.component import Component


@dataclass(frozen=True)
class Components:
    """Those that are still on the hub stand in at their published sizes, and can only be planned."""

    checkpoint: Checkpoint
    text_encoder: Component
    video_vae: Component
    audio_vae: Component
    tokenizer: Any  # None until it is downloaded


def open_vaes(found: ModelPaths, config: ModelConfig, device: torch.device) -> tuple[Component, Component]:
    """Open the video and audio VAEs."""
    paths, settings, absent = found.paths, found.settings, found.downloads
    video_vae = open_video_vae(paths[VIDEO], settings[VIDEO], device, absent=VIDEO in absent).checked()
    audio_vae = open_audio_vae(paths[AUDIO], settings[AUDIO], absent=AUDIO in absent).checked()
    return video_vae, audio_vae


def open_components(
    found: ModelPaths, config: ModelConfig, task: str, device: torch.device, dtype: torch.dtype
) -> Components:
    """Open everything that a task needs."""
    paths, settings, absent = found.paths, found.settings, found.downloads
    if TRANSFORMER in absent:
        checkpoint = random_checkpoint(Architecture())
    else:
        checkpoint = open_checkpoint(paths[TRANSFORMER], config.qkv_order)
    arch = checkpoint.architecture
    check_task(checkpoint.path, checkpoint.metadata, task)
    encoder = open_text_encoder(
        paths[TEXT], settings[TEXT], dtype, vision=task != "t2va", absent=TEXT in absent
    ).checked()
    video_vae, audio_vae = open_vaes(found, config, device)
    language = encoder.model.config.text_config
    for part, has, needs in (
        (encoder, language.hidden_size, arch.text_dim),
        (video_vae, video_vae.model.config.latent_channels, arch.latents_dim),
        (audio_vae, audio_vae.model.config.latent_channels, arch.audio_latents_dim),
    ):
        if has != needs and not absent:
            raise H3QError(
                f"{part.path} has {has} channels, but {checkpoint.path} takes {needs}. Use parts of one model."
            )
    tokenizer = None if TOKENIZER in absent else open_tokenizer(paths[TOKENIZER], language.vocab_size)
    return Components(checkpoint, encoder, video_vae, audio_vae, tokenizer)
