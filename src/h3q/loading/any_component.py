"""Opening a text encoder or a VAE for checking, when all that is known is its path and kind."""

from pathlib import Path

import torch

from h3q.checkpoint.kinds import TEXT, VIDEO
from h3q.loading.text_encoder import open_text_encoder
from h3q.loading.vae import open_audio_vae, open_video_vae
from h3q.models.component import Component


def open_component(path: Path, kind: str, model: Path | None = None) -> Component:
    """Its sizes are those in its own folder, or in the diffusers folder ``model``, or else the released ones."""

    def settings(subfolder: str) -> Path | None:
        return path if path.is_dir() else model and model / subfolder

    if kind == TEXT:
        return open_text_encoder(path, settings("text_encoder"), torch.bfloat16, vision=None)
    if kind == VIDEO:
        return open_video_vae(path, settings("vae"), torch.device("cpu"))
    return open_audio_vae(path, settings("audio_vae"))
