"""Opening a set of components and checking that they belong together. No weights are loaded."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.published import variant_for
from h3q.checkpoint.source import Checkpoint, open_checkpoint
from h3q.config import ModelConfig
from h3q.errors import H3QError, printable
from h3q.formats.layout import Format
from h3q.loading.choose import component_width, transformer_widths
from h3q.loading.paths import TOKENIZER, ModelPaths
from h3q.loading.stand_ins import float_stand_in, pruned_int8_stand_in
from h3q.loading.text_encoder import open_text_encoder
from h3q.loading.tokenizer import open_tokenizer
from h3q.loading.vae import open_audio_vae, open_video_vae
from h3q.loading.variants import VARIANT_NAMES, variant_of
from h3q.models.component import Component

log = logging.getLogger(__name__)

_DEFAULT_ENCODER_FORMAT = Format("nvfp4", full_precision=True)


@dataclass(frozen=True)
class Components:
    """Everything that a task needs. A component that is still on the hub has a stand-in, which can only be planned."""

    checkpoint: Checkpoint
    text_encoder: Component
    video_vae: Component
    audio_vae: Component
    tokenizer: Any  # None until it is downloaded


def open_transformer(found: ModelPaths, config: ModelConfig) -> Checkpoint:
    """Open the transformer's checkpoint. It is the same for any task, so ``check_task`` follows at each request."""
    path = found.paths[TRANSFORMER]
    if found.awaits_default(TRANSFORMER):
        return pruned_int8_stand_in(path)
    if TRANSFORMER in found.downloads:
        return float_stand_in(path)
    return open_checkpoint(path, config.qkv_order, allow_zeros=config.allow_zeros)


def check_task(checkpoint: Checkpoint, task: str) -> None:
    """Warn if a transformer's weights were trained for another task."""
    held = variant_of(checkpoint) if checkpoint.files else None
    needed = variant_for(task)
    if held and held != needed:
        log.warning(
            "%s looks like %s weights, but this request needs %s ones, so the clip may be poor or ignore its inputs",
            printable(checkpoint.path),
            VARIANT_NAMES[held],
            VARIANT_NAMES[needed],
        )


def open_encoder(found: ModelPaths, config: ModelConfig, task: str, dtype: torch.dtype) -> Component:
    """Open the text encoder, with its vision tower unless the task has only text."""
    encoder = open_text_encoder(
        found.paths[TEXT],
        found.settings[TEXT],
        dtype,
        vision=task != "t2va",
        absent=TEXT in found.downloads,
        mmproj=found.llm_vision,
        stand_in_format=_DEFAULT_ENCODER_FORMAT if found.awaits_default(TEXT) else None,
    )
    return encoder.validated(config.allow_zeros)


def open_vaes(found: ModelPaths, config: ModelConfig, device: torch.device) -> tuple[Component, Component]:
    """Open the video and audio VAEs."""
    video_vae = open_video_vae(found.paths[VIDEO], found.settings[VIDEO], device, absent=VIDEO in found.downloads)
    audio_vae = open_audio_vae(found.paths[AUDIO], found.settings[AUDIO], absent=AUDIO in found.downloads)
    return video_vae.validated(config.allow_zeros), audio_vae.validated(config.allow_zeros)


def open_text_tokenizer(found: ModelPaths, text_encoder: Component) -> Any:
    """Open the tokenizer for a text encoder. Return None if it has yet to be downloaded."""
    if TOKENIZER in found.downloads:
        return None
    return open_tokenizer(found.paths[TOKENIZER], text_encoder.model.config.text_config.vocab_size)


def check_compatible(components: Components) -> None:
    """Refuse a text encoder or VAE whose channels aren't those that the transformer takes. Stand-ins pass."""
    checkpoint = components.checkpoint
    needed = transformer_widths(checkpoint.architecture)
    others = {TEXT: components.text_encoder, VIDEO: components.video_vae, AUDIO: components.audio_vae}
    for kind, component in others.items():
        width = component_width(component, kind)
        if checkpoint.files and component.files and width != needed[kind]:
            raise H3QError(
                f"{component.path} has {width} channels, but {checkpoint.path} takes {needed[kind]}. "
                "Use components of one model."
            )
