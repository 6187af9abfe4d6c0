"""The record of everything that a clip's bits depend on. It is saved with the latents and in the clip's comment.

It names no folder, since clips are shared.
"""

import json
from dataclasses import asdict
from pathlib import Path

import torch

from h3q import __version__
from h3q.checkpoint.io.container import parse_object
from h3q.errors import H3QError
from h3q.kernels.backend import backend_for
from h3q.media.clip_formats import ClipFormat
from h3q.media.conditions import Media
from h3q.models.component import Component
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.text_input import PromptTokens
from h3q.pipeline.clip_files import read_comment
from h3q.pipeline.fingerprints import fingerprint, modification_times
from h3q.pipeline.latents import Settings
from h3q.pipeline.model_cache import Models
from h3q.pipeline.request import Request
from h3q.runtime.distributed import ParallelGroup

_MAY_DIFFER_BY_RANK = ("kernels", "model_file_time")


def run_settings(models: Models, media: Media, execution: ExecutionConfig, device: torch.device) -> Settings:
    """Return what all the clips of a call share."""
    loader = models.loader
    checkpoint = loader.checkpoint
    encoders = [models.video_vae, models.audio_vae] if media.digests else []
    files = [*checkpoint.files, *models.text_encoder.files]
    files += [file for vae in encoders for file in vae.files]
    files += [file for lora in loader.loras for file in lora.files]
    return {
        "task": media.task,
        "transformer": f"{fingerprint(checkpoint.files)}, {checkpoint.qkv_order} QKV order, {loader.describe()}",
        "text_encoder": fingerprint(models.text_encoder.files),
        "vaes": [fingerprint(vae.files) for vae in encoders],
        "loras": [f"{fingerprint(lora.files)}, {lora.describe()}" for lora in loader.loras],
        "media": list(media.digests),
        "attention": execution.describe(),
        "dtype": str(loader.dtype),
        "kernels": backend_for(device).description,
        "model_file_time": modification_times(files),
    }


def clip_settings(request: Request, tokens: PromptTokens, shared: Settings) -> Settings:
    """Return one clip's settings as they read back from JSON, those that best explain a difference first."""
    versions = {"versions": f"h3q {__version__}, torch {torch.__version__}"}
    settings = versions | {"prompt": request.prompt} | asdict(request) | shared | {"prompt_tokens": tokens.digest}
    return parse_object(json.dumps(settings))


def with_decoders(settings: Settings, video_vae: Component, audio_vae: Component, clip_format: ClipFormat) -> Settings:
    """Add what a written clip depends on beyond its latents."""
    files = [*video_vae.files, *audio_vae.files]
    crf = clip_format.video.crf if clip_format.video else None
    return settings | {"decoders": f"{fingerprint(files)}, {modification_times(files)}", "crf": crf}


def read_clip_settings(path: Path) -> Settings:
    """Return the settings in a clip's comment, or nothing if h3q didn't write it."""
    try:
        return parse_object(read_comment(path))
    except ValueError:
        return {}


def first_difference(wanted: Settings, saved: Settings) -> str | None:
    """Return the name, in words, of the first setting that was saved with another value."""
    for name, value in wanted.items():
        if saved.get(name) != value:
            return name.replace("_", " ")
    return None


def check_ranks_agree(ranks: ParallelGroup, settings: list[Settings]) -> None:
    """Refuse to go on unless this rank has rank 0's clips, files and options. Their cards may differ."""
    comparable = [{name: each[name] for name in each if name not in _MAY_DIFFER_BY_RANK} for each in settings]
    main = ranks.broadcast_from_main(lambda: comparable)
    differences = ["number of clips"] if len(main) != len(comparable) else map(first_difference, comparable, main)
    difference = next(filter(None, differences), None)
    if difference:
        raise H3QError(f"it has another {difference} than rank 0. Give every rank the same files and command.")
