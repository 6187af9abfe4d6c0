"""The parts for one task: opened and checked against one another at once, and loaded when a stage needs them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.component import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.source import Checkpoint
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.errors import H3QError
from h3q.model.loader import Loader
from h3q.model.stream import Stream
from h3q.model.transformer import Transformer
from h3q.parts.part import Part
from h3q.parts.text import open_text_encoder
from h3q.parts.tokenizer import open_tokenizer
from h3q.parts.vae import open_audio_vae, open_video_vae
from h3q.pipeline.decode import Decoder
from h3q.pipeline.plan import Plan
from h3q.pipeline.sources import TOKENIZER, Located, check_task


@dataclass
class Models:
    task: str
    loader: Loader
    encoder: Part
    video_vae: Part
    audio_vae: Part
    tokenizer: Any  # None in a dry run that hasn't downloaded it
    downloads: dict[str, int]
    encoded: dict[str, dict[str, Any]] = field(default_factory=dict)  # by prompt and media
    # What is loaded, and the plan that it was loaded under.
    plan: Plan | None = None
    text_layers: Stream[None] | None = None
    transformer: Transformer | None = None
    decoder: Decoder | None = None

    def drop_text(self) -> None:
        self.text_layers = None
        self.encoder.unload("language_model.layers")

    def drop(self) -> None:
        self.drop_text()
        self.plan = self.transformer = self.decoder = None


def open_models(
    found: Located,
    task: str,
    device: torch.device,
    dtype: torch.dtype,
    open_transformer: Callable[[Any], Checkpoint],
    plan_loader: Callable[[Checkpoint], Loader],
) -> Models:
    """Parts that a dry run left on the hub stand in at the released model's sizes."""
    paths, settings, absent = found.paths, found.settings, found.downloads
    checkpoint = random_checkpoint(Architecture()) if TRANSFORMER in absent else open_transformer(paths[TRANSFORMER])
    loader, arch = plan_loader(checkpoint), checkpoint.architecture
    check_task(checkpoint.path, checkpoint.metadata, task)
    encoder = open_text_encoder(
        paths[TEXT], settings[TEXT], dtype, vision=task != "t2va", absent=TEXT in absent
    ).checked()
    video_vae = open_video_vae(paths[VIDEO], settings[VIDEO], device, absent=VIDEO in absent).checked()
    audio_vae = open_audio_vae(paths[AUDIO], settings[AUDIO], absent=AUDIO in absent).checked()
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
    return Models(task, loader, encoder, video_vae, audio_vae, tokenizer, absent)
